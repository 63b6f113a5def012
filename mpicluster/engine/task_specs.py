"""Reads a task as the call that its user made."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask._task_spec import Alias, DataNode, Dict, GraphNode, NestedContainer, Task, TaskRef
from dask.typing import Key
from dask.utils import methodcaller
from distributed import Scheduler
from distributed.scheduler import TaskState

from ..base import call_text
from ..base.call_text import Verbatim
from ..net.messages import IS_CALL

#: Their tasks are made by a library, to compute a collection.
_LIBRARIES = ("dask.", "distributed.", "xarray.backends.")


class Call(NamedTuple):
    function: Callable[..., Any]
    #: As the graph has them.
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def call_of(task: TaskState) -> Call | None:
    """Return the call that the task makes, with any `functools.partial` undone."""
    spec = task.run_spec
    if not isinstance(spec, Task):
        return None
    function, args, kwargs = spec.func, spec.args, spec.kwargs
    while isinstance(function, partial):
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    return Call(function, args, kwargs)


def users_call_of(task: TaskState) -> Call | None:
    """Return the task's call if it came from `submit`, `map` or `delayed`."""
    if not (isinstance(task.key, str) or IS_CALL in (task.annotations or ())):
        return None
    call = call_of(task)
    if call is None or isinstance(call.function, methodcaller):
        return call
    module = getattr(call.function, "__module__", None)
    return None if isinstance(module, str) and module.startswith(_LIBRARIES) else call


def name(task: TaskState, *, with_inputs: bool = True) -> str:
    """Return the task's name as a person would know it: `member(7)`, or else its key."""
    call = users_call_of(task)
    if call is None:
        return call_text.shortened(call_text.one_line(str(task.key)))
    return name_of_call(task, call, with_inputs=with_inputs)


def name_of_call(task: TaskState, call: Call, *, with_inputs: bool = True) -> str:
    def of_input(key: Key) -> Verbatim:
        found = (each for each in task.dependencies if each.key == key)
        if with_inputs and len(task.dependencies) < 10 and (other := next(found, None)):
            return Verbatim(name(other, with_inputs=False))
        return Verbatim("…")

    args = [plain(value, of_input) for value in call.args]
    kwargs = {keyword: plain(value, of_input) for keyword, value in call.kwargs.items()}
    return call_text.of_function(call.function, args, kwargs)


def plain(value: Any, of_input: Callable[[Key], object]) -> Any:
    """An argument without the graph's nodes. `of_input` stands in for another task's result."""
    if not isinstance(value, GraphNode | TaskRef):
        return value
    if isinstance(value, DataNode):
        return value.value
    if isinstance(value, Alias):
        return of_input(value.target)
    if isinstance(value, TaskRef):
        return of_input(value.key)
    if not isinstance(value, NestedContainer):
        return Verbatim("…")
    items = [plain(item, of_input) for item in value.args[:20]]
    if isinstance(value, Dict):
        return dict(zip(items[::2], items[1::2], strict=True))
    return items


def name_of_key(scheduler: Scheduler, key: Key) -> str:
    task = scheduler.tasks.get(key)
    return name(task) if task else call_text.one_line(str(key))


def by_name(scheduler: Scheduler, seconds: Mapping[Key, float]) -> dict[str, float]:
    return {name_of_key(scheduler, key): value for key, value in seconds.items()}
