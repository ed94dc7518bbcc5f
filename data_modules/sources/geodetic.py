"""Conversion of latitude and longitude to a local metric frame."""

import numpy as np

_EARTH_RADIUS_M = 6378137.0


def convert_geodetic_to_local(coordinates: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """(N, 3) metres east, north and up of `origin`, by a Mercator projection that is true to scale there.

    Args:
        coordinates: (N, 3) latitude and longitude in degrees, and altitude in metres.
        origin: (3,) in the same units.
    """
    values = np.vstack([origin, coordinates])
    latitude_rad, longitude_rad = np.radians(values[:, :2]).T
    scale_m = _EARTH_RADIUS_M * np.cos(latitude_rad[0])
    north_m = scale_m * np.arcsinh(np.tan(latitude_rad))
    positions_m = np.column_stack([scale_m * longitude_rad, north_m, values[:, 2]])
    return positions_m[1:] - positions_m[0]
