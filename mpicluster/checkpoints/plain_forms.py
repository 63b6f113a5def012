"""The few types whose pickles will not do for a fingerprint: there is none, or it holds caches and
random tokens, or it depends on how the value came about. They go by their package and name, so that
nothing has to be imported."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

Form = Callable[[Any], object]

_NO_INPUTS = {
    "logging": "Logger LoggerAdapter Handler",
    "loguru": "Logger",
    "_thread": "lock RLock",
    "threading": "Condition Semaphore",
    "multiprocessing": "SemLock Pool",
    "concurrent": "Executor",
    "filelock": "BaseFileLock",
    "dask": "SerializableLock",
    "distributed": "Client Cluster Worker Lock MultiLock Semaphore",
    "xarray": "SerializableLock CombinedLock DummyLock",
    "mpicluster": "MPICluster",
    "weakref": "WeakKeyDictionary WeakValueDictionary",
}


def _masked(array: Any) -> object:
    from numpy.ma import getmaskarray

    return array.data, getmaskarray(array), array.fill_value, array.hardmask


def _frame(frame: Any) -> object:
    columns = [column.array for _, column in frame.items()]
    return frame.index, frame.columns, columns, frame.attrs


def _variable(variable: Any) -> object:
    return variable.dims, variable._data, variable.attrs, variable.encoding


def _dataset(dataset: Any) -> object:
    indexes = {name: type(index) for name, index in dataset.xindexes.items()}
    coordinates = set(dataset.coords)
    return dict(dataset.variables), coordinates, indexes, dataset.attrs, dataset.encoding


def _strings(array: Any) -> object:
    """Whether or not Arrow holds them."""
    return array.dtype.na_value, array.to_numpy(object, na_value=None)


_FORMS: dict[str, Form] = {
    "builtins.mappingproxy": dict,
    "builtins.dict_keys": list,
    "builtins.dict_values": list,
    "builtins.dict_items": list,
    "builtins.memoryview": lambda view: (view.format, view.shape, view.tobytes()),
    "builtins.property": lambda member: (member.fget, member.fset, member.fdel),
    "builtins.classmethod": lambda member: member.__func__,
    "builtins.staticmethod": lambda member: member.__func__,
    "builtins.method": lambda method: (method.__func__, method.__self__),
    "ctypes.CDLL": lambda library: library._name,
    "pathlib.PosixPath": os.fspath,
    "pathlib.PurePosixPath": os.fspath,
    "numpy.MaskedArray": _masked,
    "numpy.NpzFile": lambda archive: archive.zip.filename,
    "h5py.File": lambda file: file.filename,
    "netCDF4.Dataset": lambda dataset: dataset.filepath(),
    "numba.CPUDispatcher": lambda compiled: (compiled.py_func, compiled.targetoptions),
    "pandas.DataFrame": _frame,
    "pandas.Series": lambda series: (series.index, series.name, series.array, series.attrs),
    "pandas.StringArray": _strings,
    "pandas.ArrowStringArray": _strings,
    "xarray.Variable": _variable,
    "xarray.IndexVariable": _variable,
    "xarray.Dataset": _dataset,
    "xarray.DataArray": lambda array: (array.name, array.variable, array.coords.to_dataset()),
    "xarray.CachingFileManager": lambda manager: (manager._args, manager._kwargs),
}


def name_of(kind: type) -> str:
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"


@lru_cache(maxsize=1024)
def is_no_input(kind: type) -> bool:
    names = (name_of(base).split(".", 1) for base in kind.__mro__)
    return any(name in _NO_INPUTS.get(package, "").split() for package, name in names)


def is_distribution(kind: type) -> bool:
    return any(
        name_of(base) in ("scipy.rv_continuous", "scipy.rv_discrete") for base in kind.__mro__
    )


def form_of(kind: type) -> Form | None:
    """Not for a subclass, which may hold more."""
    return _FORMS.get(name_of(kind))
