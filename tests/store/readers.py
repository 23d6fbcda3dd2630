"""pandas, Polars and DuckDB on a folder of Parquet files, as someone without orbitlib uses them."""

import os
from urllib.parse import parse_qsl

import duckdb
import pandas as pd
import polars as pl
from fsspec.implementations.arrow import ArrowFSWrapper

from orbitlib.files.locations import Location


def _pandas(folder, columns):
    rows = pd.read_parquet(str(folder))[columns].astype(object)
    return rows.where(rows.notna(), None).itertuples(index=False, name=None)


def _polars(folder, columns):
    if folder.is_local:
        return pl.read_parquet(folder.path).select(columns).rows()
    host = dict(parse_qsl(folder.options)).get("endpoint_override")
    options = {"aws_endpoint_url": f"http://{host}" if host else os.environ["AWS_ENDPOINT_URL"]}
    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION")
    options |= {key.lower(): os.environ[key] for key in keys} | {"aws_allow_http": "true"}
    rows = pl.read_parquet(
        f"s3://{folder.path}/", storage_options=options, credential_provider=None
    )
    return rows.select(columns).rows()


def _duckdb(folder, columns):
    """DuckDB would download its own client for S3, so it is lent pyarrow's."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        if not folder.is_local:
            connection.register_filesystem(ArrowFSWrapper(folder.filesystem))
        files = f"{'' if folder.is_local else 's3://'}{folder.path}/**/*.parquet"
        return connection.sql(f"SELECT {', '.join(columns)} FROM '{files}'").fetchall()


READERS = {"pandas": _pandas, "polars": _polars, "duckdb": _duckdb}
FAILURES = (OSError, ValueError, pl.exceptions.PolarsError, duckdb.Error)
"""What they raise for a file that is gone, or is no Parquet."""


def read_latest(reader, root, table, *columns):
    return sorted(READERS[reader](Location.of(root) / "latest" / table, list(columns)), key=repr)
