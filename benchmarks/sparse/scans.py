"""Point clouds to time: a PLY file's, or a simulated spinning lidar's."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.errors import BenchmarkError

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# A multiple of every stride in the networks, so that a shifted cloud has the same maps.
_ALIGNMENT = 16


def read_ply(path: Path) -> NDArray[Any]:
    """[points, 3]. The vertices must be the file's first element."""
    try:
        header, _, body = path.read_bytes().partition(b"end_header")
        lines = [line.split() for line in header.decode(errors="replace").splitlines()]
        (encoding,) = [line[1] for line in lines if line[:1] == ["format"]]
        first, *later = [number for number, line in enumerate(lines) if line[:1] == ["element"]]
        properties = [line[1:] for line in lines[first : min(later, default=None)] if line[:1] == ["property"]]
        dtype = np.dtype([(name, _TYPES.get(kind, kind)) for kind, name in properties]).newbyteorder(_ORDERS[encoding])
        count, body = int(lines[first][2]), body.partition(b"\n")[2]
        if encoding == "ascii":
            vertices = np.loadtxt(body.decode().splitlines()[:count], dtype, ndmin=1)
        else:
            vertices = np.frombuffer(body, dtype, count)
        points = np.stack([vertices[axis] for axis in "xyz"], 1).astype(np.float64)
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        raise BenchmarkError(f"cannot read the vertices of {path} as PLY: {error}") from None
    if not len(points := points[np.isfinite(points).all(1)]):
        raise BenchmarkError(f"{path} has no finite vertices")
    return points


def synthetic_scan() -> NDArray[Any]:
    """The returns of 32 beams, in metres, from the ground and from a ring of walls at random distances."""
    random = np.random.default_rng(0)
    turn, tilt = np.meshgrid(np.linspace(0, 2 * np.pi, 2000), np.radians(np.linspace(-25, 10, 32)), indexing="ij")
    walls = random.uniform(2.5, 12, 41)[(turn / (2 * np.pi) * 40).astype(int)]
    reach = np.minimum(walls, 1.7 / np.tan(np.maximum(-tilt, 1e-6)))
    points = np.stack([reach * np.cos(turn), reach * np.sin(turn), reach * np.tan(tilt)], -1).reshape(-1, 3)
    return np.asarray(random.normal(points, 0.01))


def voxels(points: NDArray[Any], size: float) -> NDArray[np.int32]:
    """The distinct voxels, in the order in which the scan meets them. None is negative, which spconv needs."""
    cells = np.floor(points / size).astype(np.int32)
    cells = cells[np.sort(np.unique(cells, axis=0, return_index=True)[1])]
    shifted: NDArray[np.int32] = cells - cells.min(0) // _ALIGNMENT * _ALIGNMENT
    return shifted


def extent(coordinates: NDArray[np.int32]) -> list[int]:
    return [(int(highest) // _ALIGNMENT + 1) * _ALIGNMENT for highest in coordinates.max(0)]


def side_by_side(coordinates: NDArray[np.int32], copies: int) -> NDArray[np.int32]:
    """A larger cloud with as many neighbours for each point."""
    step = np.array([extent(coordinates)[0] + 2 * _ALIGNMENT, 0, 0], np.int32)
    return np.concatenate([coordinates + copy * step for copy in range(copies)])
