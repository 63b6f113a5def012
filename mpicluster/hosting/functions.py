"""Python functions that run in processes of their own: `task`, and `mpi.function`."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib import import_module
from types import MethodType
from typing import Any, ParamSpec, TypeVar, overload

import cloudpickle

from ..base import call_text
from ..checkpoints import tracing
from ..checkpoints.elsewhere import call_traced
from ..checkpoints.outcomes import AGAIN
from ..checkpoints.reach import Reached, reached_from
from ..errors import InvalidRequest
from ..net import needs
from ..net.needs import Shape
from . import calls
from .programs import Program
from .servers import Call

P = ParamSpec("P")
T = TypeVar("T")
Memory = str | Sequence[str] | None
Timeout = float | str | Sequence[float | str] | None


def _decorated(module: str, name: str) -> Any:
    """The function below the decorators of that name."""
    found: Any = reduce(getattr, name.split("."), import_module(module))
    while not isinstance(found, Function):
        found = found.__wrapped__
    return found._sealed.opened()


class _ByName:
    """Pickle finds only the decorator under its name, and would send all that it refers to."""

    def __init__(self, function: Any) -> None:
        self._name = function.__module__, function.__qualname__

    def __reduce__(self) -> tuple[Any, ...]:
        return _decorated, self._name


def _is_found_by_name(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    by_value = {"__main__", "__mp_main__", *cloudpickle.list_registry_pickle_by_value()}
    if module not in sys.modules or by_value & {module, module.partition(".")[0]}:
        return False
    try:
        return _decorated(module, function.__qualname__) is function
    except AttributeError:
        return False


class _Sealed:
    """A function that stays pickled after a journey. Unpickled on the head or a worker, one that
    refers to `mpi4py.MPI` would start MPI there."""

    def __init__(
        self, function: Callable[..., Any] | bytes, reached: Reached | None = None
    ) -> None:
        self._function, self._reached = function, reached

    def __bytes__(self) -> bytes:
        function = self._function
        if isinstance(function, bytes):
            return function
        return bytes(
            cloudpickle.dumps(_ByName(function) if _is_found_by_name(function) else function)
        )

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
    """Returns the results by rank."""

    _uses_mpi = True

    def __init__(self, function: Callable[..., Any], shape: Shape) -> None:
        if not callable(function):
            raise InvalidRequest(f"f: {function!r} is not a function")
        self._sealed = _Sealed(function)
        #: Under the name by which the head finds it.
        self.mpi_shape = shape
        named = getattr(function, "func", function)
        self.__name__ = getattr(named, "__name__", type(named).__name__)
        self.__qualname__ = getattr(named, "__qualname__", self.__name__)
        self.__doc__ = named.__doc__

    def _server(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
        ranks = self.mpi_shape.ranks if self._uses_mpi else 0
        return Program(
            name=call_text.of_function(self, args, kwargs),
            kind=call_text.kind_of(self, args),
            path=sys.executable,
            argv=[sys.executable, "-m", f"{__package__}.function_server", str(ranks)],
            cwd=os.getcwd(),
            is_server=True,
            is_plain=not self._uses_mpi,
            uses_mpi=self._uses_mpi,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        server, trace = self._server(args, kwargs), tracing.current()
        call = Call(bytes(self._sealed), args, kwargs)
        if trace is None:
            return calls.call(self.mpi_shape, server, call)
        with tracing.traced(None):
            code = self._sealed._checkpointed_as().digest
        traced = cloudpickle.dumps(partial(call_traced, call.function, code))
        by_rank: Any = calls.call(self.mpi_shape, server, call._replace(function=traced))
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


class Task(Function):
    """Returns the value itself."""

    _uses_mpi = False

    def __init__(self, function: Callable[..., Any], shape: Shape) -> None:
        super().__init__(function, shape)
        self.__module__ = getattr(function, "__module__", None) or __name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        (value,) = super().__call__(*args, **kwargs)
        return value

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _without_needs(self) -> Any:
        return self._sealed.opened()

    def _checkpointed_as(self) -> object:
        return (self._sealed,)

    def __repr__(self) -> str:
        return f"<task {self.__name__} on {self.mpi_shape}>"


@overload
def task(
    f: Callable[P, T],
    *,
    cores: int = 1,
    memory: Memory = None,
    gpus: float = 0,
    timeout: Timeout = None,
) -> Callable[P, T]: ...
@overload
def task(
    *, cores: int = 1, memory: Memory = None, gpus: float = 0, timeout: Timeout = None
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def task(
    f: Any = None, *, cores: Any = 1, memory: Any = None, gpus: Any = 0, timeout: Any = None
) -> Any:
    """Return `f`, made to run in a process of its own, with just the resources that it asks for.

    It is for `submit`, `map` and `delayed`, and can also be called, in a task or outside a cluster.
    A job that could hold it is started if none that runs can.

    Args:
        f: The function. Without it, `task` is a decorator.
        cores: The physical cores that it is bound to. `OMP_NUM_THREADS` and its like are set to it.
        memory: As `"4G"`, for its process and all that this starts. If it passes that, it is
            ended, and with a list it runs again with the next value.
        gpus: Their number, or a part of one, as 0.5. It sees no others.
        timeout: Seconds, or a time such as `"2h"`. It takes a list too.

    Raises:
        InvalidRequest: For a wrong value; or at a call, if no job could ever hold it.
        AttemptsExhausted: At a call that has passed its last `memory`.
        ClusterTimeout: At a call that has passed its last `timeout`.
        ClusterError: At a call whose process has crashed.

    Example:
        >>> @mpicluster.task(cores=8, memory=["4G", "16G"], timeout="2h")
        ... def fit(member): ...
        >>> results = client.gather(client.map(fit, members))
    """
    threads = needs.whole("cores", cores)
    shape = Shape.checked(1, threads=threads, gpus=gpus, memory=memory, timeout=timeout)
    if f is None:
        return partial(task, cores=cores, memory=memory, gpus=gpus, timeout=timeout)
    if hasattr(f, needs.SHAPE):
        raise InvalidRequest(f"task: {call_text.name_of(f)} has processes of its own already")
    inner, checkpoint = getattr(f, AGAIN, (None, None))
    if checkpoint and inner is f.__wrapped__:  # the worker looks it up, and tells the head
        return checkpoint(Task(inner, shape))
    return Task(f, shape)
