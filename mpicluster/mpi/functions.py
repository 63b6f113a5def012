"""A Python function that runs on ranks."""

from collections.abc import Callable
from typing import Any

import cloudpickle

from ..base.errors import InvalidRequest
from ..net.cores import Shape
from . import calls
from .worlds import Call


class _Sealed:
    """A function that stays pickled after a journey. Unpickled on the head or a worker, one that
    refers to `mpi4py.MPI` would start MPI there."""

    def __init__(self, function: Callable[..., Any] | bytes) -> None:
        self.function = function

    def __bytes__(self) -> bytes:
        function = self.function
        return function if isinstance(function, bytes) else cloudpickle.dumps(function)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _Sealed, (bytes(self),)


class Function:
    def __init__(self, function: Callable[..., Any], shape: Shape, timeout: float) -> None:
        if not callable(function):
            raise InvalidRequest(f"f: {function!r} is not a function")
        self._sealed, self.mpi_shape, self._timeout = _Sealed(function), shape, timeout
        named = getattr(function, "func", function)
        self.__name__ = getattr(named, "__name__", type(named).__name__)
        self.__qualname__ = getattr(named, "__qualname__", self.__name__)
        self.__doc__ = named.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(bytes(self._sealed), args, kwargs)
        return calls.call(self.mpi_shape, self.__name__, call, self._timeout)

    def _checkpointed_as(self) -> object:
        """What its results depend on."""
        function = self._sealed.function
        opened = cloudpickle.loads(function) if isinstance(function, bytes) else function
        return opened, self.mpi_shape.ranks

    def __repr__(self) -> str:
        return f"<MPI function {self.__name__} on {self.mpi_shape}>"
