"""The baseline for a fit: k-means cells, with a PCA plane in each."""

import warnings

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus

PLANES = 1024


def local_pca_errors(
    train: np.ndarray, test: np.ndarray, dim: int, most: int = PLANES, rounds: int = 10
) -> np.ndarray:
    """Each test point's distance from its cell's plane. A small cloud gets fewer cells."""
    centre = train.mean(axis=0)
    train, test = train - centre, test - centre
    count = int(np.clip(len(train) // (8 * dim), 1, most))
    with warnings.catch_warnings(action="ignore"):  # of repeated points
        seeds = kmeans_plusplus(train[:: 1 + len(train) // (16 * count)], count, random_state=0)[0]
        cells = KMeans(count, init=seeds, max_iter=rounds)
        owners, tested = cells.fit_predict(train), cells.predict(test)
    errors = np.empty(len(test))
    for cell in np.unique(tested):
        own = train[owners == cell] if (owners == cell).any() else cells.cluster_centers_[[cell]]
        axes = np.linalg.svd(own - own.mean(axis=0), full_matrices=False)[2][:dim]
        offsets = test[tested == cell] - own.mean(axis=0)
        errors[tested == cell] = np.linalg.norm(offsets - offsets @ axes.T @ axes, axis=1)
    return errors
