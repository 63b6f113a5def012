"""`checkpoint`, and what it does at each call."""

import functools
import inspect
import os
import pickle
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import chain
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from ..base import call_text
from ..errors import InvalidRequest
from . import (
    dependencies,
    first_format,
    identity,
    installation,
    outcomes,
    results,
    tracing,
    variables,
)
from .outcomes import AGAIN, MARK, Outcome
from .results import Header, Slot
from .tracing import Trace
from .variables import Environments

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Path = str | os.PathLike[str]
Inputs = Path | Iterable[Path] | Callable[..., Path | Iterable[Path] | None] | None
_MISSING: Any = object()
_NAMED_CHANGES = 3
_imported = installation.ImportedModules()
#: By the folder and the name of each function, as a worker gets a new copy of it with each task.
_assignments: dict[tuple[str, str], variables.Assignments] = defaultdict(variables.Assignments)


class Checkpointed(Protocol[P, T_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...
    def is_stored(self, *args: P.args, **kwargs: P.kwargs) -> bool: ...
    def forget(self, *args: P.args, **kwargs: P.kwargs) -> None: ...


@dataclass(eq=False)
class _Checkpoint:
    f: Callable[..., Any]
    #: `f`, or the `task` around it. Where it runs does not change its result.
    run: Callable[..., Any]
    name: str
    folder: str
    inputs: Any
    version: object
    #: Where release 80625d1 kept this function's results, if they are to be adopted.
    adopted_from: str | None

    def _checkpointed_as(self) -> tuple[object, ...]:
        """To another checkpointed function that reaches this one."""
        return (
            (self.f,) if self.version is None else (self.name.encode(), repr(self.version).encode())
        )

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outer = tracing.current()
        with tracing.traced(None):
            call = _Call(self, args, kwargs, outer)
            if (value := call.reuse()) is not _MISSING:
                return value
            with outcomes.listener().turn(call.slot.path):
                value = call.reuse()  # the same call may just have finished elsewhere
                return call.compute() if value is _MISSING else value

    def is_stored(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether this call would return a stored result now. It does not call the function."""
        self._check_arguments(args, kwargs)
        with tracing.traced(None):
            return _Call(self, args, kwargs).is_stored()

    def forget(self, /, *args: Any, **kwargs: Any) -> None:
        """Delete this call's stored result, if it has one, so that it is computed again."""
        self._check_arguments(args, kwargs)
        with tracing.traced(None):
            _Call(self, args, kwargs).forget()

    def _check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Or a call that could never be made would simply not be stored."""
        try:
            with suppress(ValueError):  # it has no signature
                inspect.signature(self.f, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}. For a method, pass its object first.") from None


class _Call:
    def __init__(
        self,
        checkpoint: _Checkpoint,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outer: Trace | None = None,
    ) -> None:
        self._own, self._args, self._kwargs, self._outer = checkpoint, args, kwargs, outer
        self._name, self._cwd = checkpoint.name, os.getcwd()
        self._identity = identity.of_call(
            checkpoint.f, self._name, args, kwargs, checkpoint.version
        )
        self.slot = Slot(checkpoint.folder, self._name, self._identity)
        self._declared = _paths(checkpoint.inputs, args, kwargs)
        self._why_stale: str | None = None
        self._assignments = _assignments[checkpoint.folder, self._name]

    def _tell(self, kind: Any, reason: str = "", advice: str = "") -> None:
        outcomes.listener().tell(Outcome(self._name, kind, reason, advice))

    def _named_files(self) -> list[str]:
        words = self._identity.words | self._identity.reached.words
        named = dependencies.named_files(words, self._cwd)
        for path in self._declared:
            named += dependencies.declared_files(path, self._cwd)
        return named

    def _environments(self) -> Environments:
        copies = variables.copies_among(self._identity.reached.environments)
        return [self._assignments.inherited(), *copies]

    def _named_among(self, known: Iterable[str]) -> set[str]:
        reached = self._identity.reached
        return variables.among(reached.identifiers | reached.words | self._identity.words, known)

    def _named_variables(self, envs: Environments) -> set[str]:
        """It may read these where that is not seen: of a copy, or in a child process."""
        reached = self._identity.reached
        is_reader = reached.reads_variables or reached.environments
        return self._named_among(chain(*envs)) if is_reader else set()

    # Looking it up

    def _is_true(self, header: Header) -> bool:
        named, as_left = self._named_files(), self.slot.as_left
        self._why_stale = dependencies.why_stale(header.files, named, self._cwd, as_left)
        if self._why_stale is None:
            envs, stored = self._environments(), header.files.variables
            self._why_stale = variables.why_stale(stored, self._named_variables(envs), envs)
        return self._why_stale is None

    def is_stored(self) -> bool:
        if header := self.slot.variants().get(self._identity.variant):
            return self._is_true(header)
        return self._adoptable() is not None

    def reuse(self) -> Any:
        try:
            with open(self.slot.path, "rb") as file:
                header = results.read_header(file)
                if not self._is_true(header):
                    return _MISSING
                value = self.slot.read_value(file)
        except (FileNotFoundError, NotADirectoryError):
            return _MISSING
        except Exception as error:  # a class that has changed can raise anything
            self._why_stale = _unreadable(error)
            return _MISSING
        if self._outer:
            self._outer.merge(dependencies.as_trace(header.files, self._cwd))
        self._remark_on_values()
        self._tell("reused")
        if self._outer is None:
            outcomes.listener().note_reuse()
        return value

    def forget(self) -> None:
        for path in filter(None, [self.slot.path, self._adoptable()]):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def _adoptable(self) -> str | None:
        if self._own.adopted_from is None:
            return None
        return first_format.find(self._own.adopted_from, self._own.f, self._args, self._kwargs)

    # Saying why

    def _remark_on_values(self) -> None:
        for path in _edited_modules(int(time.monotonic())):
            self._tell(
                "remark",
                f"{path} was edited after it had been imported, so {self._name} still runs, and is "
                "judged by, the old code. Restart Python, and the workers with client.restart().",
            )
        for label, kind in self._identity.reached.unidentified.items():
            if self._own.version is None:
                self._tell(
                    "remark",
                    f"checkpoint cannot identify {_plain_name(label)}, a value that {self._name} "
                    f"uses, as it is or holds a {kind}. If that changes, the results of "
                    f"{self._name} are still reused: name what it is made from in inputs=.",
                )

    def _remark_on_files(self) -> None:
        for path in self._declared:
            if not any(dependencies.declared_files(path, self._cwd)):
                self._tell(
                    "remark", f"checkpoint: {path}, in the inputs of {self._name}, is no file"
                )
        notice = first_format.notice(self._own.folder, self._name)
        if notice and not self._own.adopted_from:
            self._tell("remark", notice)

    def _say_why(self, variants: Mapping[str, Header]) -> None:
        if self._why_stale:
            self._tell("stale", self._why_stale)
        elif variants:
            variant, header = next(iter(variants.items()))
            advice = f'If that is harmless, version="{variant}" keeps the stored ones.'
            is_versioned = "Python" not in header.code or self._own.version is not None
            reason = _changes(header.code, self._identity.parts)
            self._tell("stale", reason, "" if is_versioned else advice)

    # Computing it

    def compute(self) -> Any:
        variants = {}
        with suppress(OSError):  # which storing meets again, and then tells
            self.slot.prepare()
            variants = self.slot.variants()
        self._remark_on_values()
        self._remark_on_files()
        envs = [dict(env) for env in self._environments()]
        trace = Trace(
            self._cwd, variables=self._named_variables(envs), assignments=self._assignments
        )
        for path in self._named_files():
            trace.meet(path)
        try:
            if (value := self._adopt(trace, envs)) is _MISSING:
                self._say_why(variants)
                with tracing.with_caches(trace, self._identity.reached.caches):
                    value = self._own.run(*self._args, **self._kwargs)
                if self._identity.reached.imports_unknown:
                    trace.read_own_modules()
                if not trace.is_interrupted:
                    self._store(value, trace, envs, variants)
        except BaseException:
            with suppress(OSError):
                self._drop_overwritten(variants, trace)
            raise
        finally:
            trace.end_watches()
            if self._outer:
                self._outer.merge(trace)
        return value

    def _adopt(self, trace: Trace, envs: Environments) -> Any:
        if self._why_stale or not (old := self._adoptable()):
            return _MISSING
        try:
            with open(old, "rb") as file:
                value = pickle.load(file)
        except Exception as error:
            self._why_stale = _unreadable(error)
            return _MISSING
        self._tell("adopted")
        if self._store(value, trace, envs, {}):
            with suppress(OSError):  # it must not be adopted again, after an edit
                os.unlink(old)
        return value

    def _drop_overwritten(self, variants: Mapping[str, Header], trace: Trace) -> None:
        """What an earlier run has left is gone, so its result must not be found again."""
        for variant, header in variants.items():
            if not trace.places.isdisjoint(header.files.places):
                self.slot.remove(variant)

    def _store(
        self, value: object, trace: Trace, envs: Environments, earlier: Mapping[str, Header]
    ) -> bool:
        """The result is worth more than its copy, so no error gets out."""
        try:
            outputs = {
                path for h in earlier.values() for path in (*h.files.outputs, *h.files.doubted)
            }
            files = dependencies.of_trace(trace, self._named_files(), self._identity.words, outputs)
            asked = trace.variables | self._named_among(trace.library_variables)
            files.variables = variables.digests(asked, envs)
            self._drop_overwritten(earlier, trace)
            self.slot.note_patched(files.patched, self._cwd)
            call = call_text.of_call(self._name, self._args, self._kwargs)
            now = datetime.now(timezone.utc).isoformat()
            self.slot.write(Header(results.FORMAT, call, now, self._identity.parts, files), value)
        except OSError as error:
            self._tell("unstored", f"{self._own.folder}: {error.strerror}")
        except Exception as error:
            self._tell("unstored", f"it cannot be pickled ({type(error).__name__}: {error})")
        else:
            return True
        return False


@functools.lru_cache(maxsize=1)
def _edited_modules(_second: int) -> list[str]:
    """Looked for only once a second, as a hit must be quick."""
    _imported.note_new()
    return installation.edited(_imported.stamps)


def _unreadable(error: Exception) -> str:
    return f"the stored file cannot be read ({type(error).__name__}: {error})"


def _plain_name(label: str) -> str:
    return label.partition("#")[0]


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    if {"version"} in (before.keys(), now.keys()):
        return "version changed"
    changed = [label for label in now if before.get(label, now[label]) != now[label]]
    if "Python" in changed:
        return "the version of Python changed"
    names = list(dict.fromkeys(map(_plain_name, changed or sorted(before.keys() ^ now.keys()))))
    more = " and more" if len(names) > _NAMED_CHANGES else ""
    return f"{', '.join(names[:_NAMED_CHANGES]) or 'its code'}{more} changed"


def _paths(
    inputs: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> list[str]:
    given = inputs(*args, **kwargs or {}) if callable(inputs) else inputs
    if given is None:
        return []
    try:
        return list(map(os.fsdecode, [given] if isinstance(given, str | os.PathLike) else given))
    except TypeError:
        raise InvalidRequest(
            f"checkpoint: inputs must be paths, folders or globs, or a function that gives them, "
            f"not {given!r}"
        ) from None


def _refuse_on_ranks(name: str) -> None:
    if getattr(sys.modules["__main__"], "SERVES_MPI_FUNCTIONS", False):
        raise InvalidRequest(
            f"{name} is checkpointed, but is called on the ranks of an MPI function, which could "
            "not agree on whether to run. Put checkpoint on the outside: "
            "checkpoint(mpi.function(f, ranks=...), folder)."
        )


@overload
def checkpoint(
    f: Callable[P, T],
    folder: Path,
    *,
    inputs: Inputs = None,
    version: str | int | None = None,
    adopt: bool = False,
) -> Checkpointed[P, T]: ...
@overload
def checkpoint(
    *, folder: Path, inputs: Inputs = None, version: str | int | None = None, adopt: bool = False
) -> Callable[[Callable[P, T]], Checkpointed[P, T]]: ...
def checkpoint(
    f: Any = None,
    folder: Any = None,
    *,
    inputs: Any = None,
    version: Any = None,
    adopt: Any = False,
) -> Any:
    """Return `f`, with its results stored in `folder` and reused for as long as they are true.

    A result is reused, in any later process, only if all of these are unchanged: the arguments; the
    code of `f`, and of your own functions and classes that it reaches; the values of the global and
    enclosed names that this code uses; the environment's variables that it reads; and the files
    that it read. The returned function also has `is_stored(*args, **kwargs)` and
    `forget(*args, **kwargs)`.

    Args:
        f: The function. Without it, `checkpoint` is a decorator.
        folder: Where the results go. In a cluster, the nodes must see it.
        inputs: Files that cannot be seen to be read, as those that a program finds by itself:
            paths, folders or globs, or a function of the call's arguments that gives them.
        version: Stands in for the code and the values, so that results outlast a harmless edit.
            Arguments, files and the environment's variables still count.
        adopt: Take over, as they are, the results that mpicluster 0.1 has stored.

    Raises:
        InvalidRequest: At a call, for an argument that no later process could recognise.

    Example:
        >>> @mpicluster.checkpoint(folder="done")
        ... def member(number):
        ...     subprocess.run(["./model", "in.nml"], cwd=f"member-{number}", check=True)
        >>> wait(client.map(member, range(300)))
    """
    if not isinstance(folder, str | os.PathLike) or not (f is None or callable(f)):
        raise InvalidRequest("Write checkpoint(f, folder), or @checkpoint(folder=...).")
    if not isinstance(version, str | int | float | None):
        raise InvalidRequest(f"checkpoint: version must be text or a number, not {version!r}")
    if not isinstance(adopt, bool):
        raise InvalidRequest(f"checkpoint: adopt must be True or False, not {adopt!r}")
    inputs = inputs if callable(inputs) else _paths(inputs)
    if f is None:
        return functools.partial(
            checkpoint, folder=folder, inputs=inputs, version=version, adopt=adopt
        )
    name = re.sub(r"[^\w.-]", "", call_text.name_of(f)) or "function"
    place = os.path.join(os.getcwd(), os.path.expanduser(folder))
    plain = f._without_needs() if hasattr(type(f), "_without_needs") else f
    adopted_from = first_format.folder_of(plain, place) if adopt else None
    own = _Checkpoint(plain, f, name, place, inputs, version, adopted_from)

    @functools.wraps(f)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        _refuse_on_ranks(own.name)
        return own.call(args, kwargs)

    again = functools.partial(checkpoint, folder=place, inputs=inputs, version=version, adopt=adopt)
    vars(checkpointed).update({"is_stored": own.is_stored, "forget": own.forget, MARK: True})
    setattr(checkpointed, AGAIN, (f, again))
    return checkpointed
