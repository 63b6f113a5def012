"""Which libraries a node imports once for all its workers, unless `preload` names others."""

import ast
import sys
from collections.abc import Iterable
from importlib.util import find_spec

_SCIPY = "fft integrate interpolate linalg ndimage optimize signal sparse spatial special stats"
#: Importing these starts no MPI, GPU or thread, so they are safe across a fork.
SAFE = [
    *("numpy", "pandas", "xarray", "dask.array", "dask.bag", "dask.dataframe"),
    *(f"scipy.{part}" for part in _SCIPY.split()),
]


def named_in(source: bytes) -> set[str]:
    """Return the names that a script imports."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def _is_installed(name: str) -> bool:
    """Whether it is an installed package, and not the user's checkout or file of that name."""
    spec = find_spec(name.partition(".")[0])
    return spec is not None and "-packages" in str(spec.origin)


def default(also: Iterable[str] = ()) -> list[str]:
    """Return the safe libraries among this process's imports and `also`."""
    used = {*sys.modules, *also}
    if "xarray" in used:  # which imports Dask's arrays only when it meets one
        used.add("dask.array")
    return [name for name in SAFE if name in used and _is_installed(name)]
