"""Scans as laspy writes them."""

import laspy
import numpy as np
import pyproj


def write_las(path, points, crs=None, point_format=6, scale=0.001, offsets=None, **attributes):
    header = laspy.LasHeader(point_format=point_format)
    header.scales = np.full(3, scale)
    header.offsets = np.floor(points.min(axis=0)) if offsets is None else np.array(offsets, float)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    for name in attributes.keys() - set(header.point_format.dimension_names):
        header.add_extra_dim(laspy.ExtraBytesParams(name, np.asarray(attributes[name]).dtype))
    las = laspy.LasData(header)
    las.x, las.y, las.z = points.T
    for name, values in attributes.items():
        las[name] = values
    path.parent.mkdir(exist_ok=True)
    las.write(path)
    return path
