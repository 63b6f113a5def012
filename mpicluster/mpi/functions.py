"""A Python function that runs on ranks."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from ..checkpoints import tracing
from ..checkpoints.elsewhere import call_traced
from ..checkpoints.reach import Reached, reached_from
from ..errors import InvalidRequest
from ..net.needs import Shape
from . import calls
from .worlds import Call


class _Sealed:
    """A function that stays pickled after a journey. Unpickled on the head or a worker, one that
    refers to `mpi4py.MPI` would start MPI there."""

    def __init__(
        self, function: Callable[..., Any] | bytes, reached: Reached | None = None
    ) -> None:
        self._function, self._reached = function, reached

    def __bytes__(self) -> bytes:
        function = self._function
        return function if isinstance(function, bytes) else cloudpickle.dumps(function)

    def __reduce__(self) -> tuple[Any, ...]:
        """A program that uses `checkpoint` sends along what that needs to know."""
        if self._reached or "mpicluster.checkpoints.checkpointing" not in sys.modules:
            return _Sealed, (bytes(self), self._reached)
        return _Sealed, (bytes(self), self._checkpointed_as().for_journey())

    def opened(self) -> Any:
        function = self._function
        return cloudpickle.loads(function) if isinstance(function, bytes) else function

    def _checkpointed_as(self) -> Reached:
        return self._reached or reached_from(self.opened())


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
        call, trace = Call(bytes(self._sealed), args, kwargs), tracing.current()
        if trace is None:
            return calls.call(self.mpi_shape, self.__name__, call, self._timeout)
        with tracing.traced(None):
            code = self._sealed._checkpointed_as().digest
        traced = cloudpickle.dumps(partial(call_traced, call.function, code))
        call = call._replace(function=traced)
        by_rank: Any = calls.call(self.mpi_shape, self.__name__, call, self._timeout)
        for _, of_rank in by_rank:
            trace.merge(of_rank)
        return [value for value, _ in by_rank]

    def _checkpointed_as(self) -> object:
        """What its results depend on."""
        return self._sealed, self.mpi_shape.ranks

    def _in_first_format(self) -> object:
        return self._sealed.opened(), self.mpi_shape.ranks

    def __repr__(self) -> str:
        return f"<MPI function {self.__name__} on {self.mpi_shape}>"
