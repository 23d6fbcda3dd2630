"""Arrow columns from NumPy arrays."""

import numpy as np
import pyarrow as pa


def list_column(matrix: np.ndarray, nan_is_null: bool = False) -> pa.Array:
    """The rows of a matrix as variable-length lists, which every Parquet reader understands."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.ravel(), from_pandas=nan_is_null))
