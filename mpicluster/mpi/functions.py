"""A Python function that runs on ranks."""

from collections.abc import Callable
from typing import Any

import cloudpickle

from ..base.errors import InvalidRequest
from ..net.cores import Shape
from . import calls
from .worlds import Call


class Function:
    """It travels with the user's function still pickled. Unpickled on the head or a worker, one
    that refers to `mpi4py.MPI` would start MPI there."""

    def __init__(self, function: Callable[..., Any], shape: Shape, timeout: float) -> None:
        if not callable(function):
            raise InvalidRequest(f"f: {function!r} is not a function")
        self._function: Callable[..., Any] | bytes = function
        self.mpi_shape, self._timeout = shape, timeout
        named = getattr(function, "func", function)
        self.__name__ = getattr(named, "__name__", type(named).__name__)
        self.__qualname__ = getattr(named, "__qualname__", self.__name__)
        self.__doc__ = named.__doc__

    def _pickled(self) -> bytes:
        function = self._function
        return function if isinstance(function, bytes) else cloudpickle.dumps(function)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": self._pickled()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._pickled(), args, kwargs)
        return calls.call(self.mpi_shape, self.__name__, call, self._timeout)

    def __repr__(self) -> str:
        return f"<MPI function {self.__name__} on {self.mpi_shape}>"
