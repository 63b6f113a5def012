"""Sees which files and variables a call uses, by Python's audit events."""

import glob
import hashlib
import inspect
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from ..base.units import MIB
from . import command_lines, file_states, installation, overwrites, variables
from .file_states import State
from .variables import Assignments

#: Modules that open source files, which count by their code and not by their text.
_READERS_OF_CODE = ("importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize")
_PASSING_THROUGH = ("glob", "pathlib", "os")
_PASSING_VARIABLES_ON = ("os", "posixpath", "collections", "string")
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
#: Of one call's files, so many are watched for being overwritten.
_WATCHES = 64
_LARGEST_SCRIPT = MIB


@dataclass
class Trace:
    """The files of one call. A path is absolute, or relative to `cwd`, as the call spelled it."""

    cwd: str
    #: Each as it was when the call first met it; None if it was not there.
    met: dict[str, State | None] = field(default_factory=dict)
    #: Those of them that Python has read.
    opened: set[str] = field(default_factory=set)
    #: The real paths of what the call is known to have written.
    written: set[str] = field(default_factory=set)
    #: The files that Python has overwritten, and each command line with its folder.
    places: set[str] = field(default_factory=set)
    #: The digest of the names that each pattern matched.
    listings: dict[str, str] = field(default_factory=dict)
    #: The programs that were found on the PATH.
    programs: dict[str, str] = field(default_factory=dict)
    #: The words of its command lines, of which one may be a whole line for a shell.
    launched: set[str] = field(default_factory=set)
    #: The variables of the environment that its code has read, or that its commands name.
    variables: set[str] = field(default_factory=set)
    #: Those that installed code has read, mostly for its own sake.
    library_variables: set[str] = field(default_factory=set)
    assignments: Assignments = field(default_factory=Assignments)
    #: When it first started a program, in nanoseconds.
    launched_at: int | None = None
    #: Those that were overwritten before anything had read them, once their watches have ended.
    overwritten: set[str] = field(default_factory=set)
    #: The call was told to end, so whatever it returns is no result.
    is_interrupted: bool = False
    watches_files: bool = True
    watches: dict[str, int] = field(default_factory=dict)

    def locate(self, path: str) -> str:
        return os.path.join(self.cwd, path)

    def spell(self, path: str) -> str:
        """For a path that the call has just used, perhaps after changing its folder."""
        if not os.path.isabs(path) and (cwd := os.getcwd()) != self.cwd:
            return os.path.join(os.path.relpath(cwd, self.cwd), path)
        return path

    def is_written(self, path: str) -> bool:
        return bool(self.written) and os.path.realpath(self.locate(path)) in self.written

    def meet(self, path: str) -> None:
        """A file that the call may read, or overwrite, where we cannot see it."""
        if path in self.met or file_states.is_cache(path):
            return
        state = self._examine(path)  # before the watch, which would see us read
        has_room = self.watches_files and len(self.watches) < _WATCHES
        if state and has_room and (watch := overwrites.watch(self.locate(path))):
            self.watches[path] = watch

    def _examine(self, path: str) -> State | None:
        """Note how the file is, and the variables that it names."""
        self.met[path] = state = file_states.of(self.locate(path))
        if state and state.size <= _LARGEST_SCRIPT:
            with suppress(OSError):  # a program need not be readable
                self.variables.update(variables.in_file(self.locate(path)))
        return state

    def read(self, path: str) -> None:
        if installation.has_file(self.locate(path)) or file_states.is_cache(path):
            return
        self.opened.add(path)
        if path not in self.met and not self.is_written(path):
            state = self._examine(path)
            if state and self.launched_at and self.launched_at < state.stamp[1] <= time.time_ns():
                self.met[path] = None  # its program has just made it

    def write(self, path: str) -> None:
        self.written.add(os.path.realpath(self.locate(path)))

    def list(self, pattern: str) -> None:
        if pattern not in self.listings and not installation.has_file(self.locate(pattern)):
            self.listings[pattern] = file_states.of_listing(pattern, self.cwd)

    def launch(self, argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> None:
        for word in command_lines.words(argv, env):
            path = self.spell(os.path.join(cwd, word.path))
            if word.role in ("output", "log"):
                self.write(path)
            elif word.role == "pattern":
                self.list(path)
                for match in file_states.matches(path, self.cwd):
                    self.meet(match)
            elif word.role == "file":
                if not installation.has_file(self.locate(path)):
                    self.meet(path)
            elif program := shutil.which(word.path, path=env.get("PATH")):
                self.meet(program)
                if env.get("PATH") == os.environ.get("PATH"):
                    self.programs[word.path] = program
        self.launched.update(argv)
        self.variables.update(name for word in argv for name in variables.in_text(word))
        line = "\0".join([self.spell(cwd), *argv])
        self.places.add(hashlib.sha256(os.fsencode(line)).hexdigest()[:32])
        self.launched_at = self.launched_at or time.time_ns()

    def read_own_modules(self) -> None:
        """For code that cannot be followed, the text of all the user's modules stands in."""
        for path in installation.own_module_files():
            self.read(path)

    def has_changed(self) -> bool:
        files, listings = self.met.copy().items(), self.listings.copy().items()
        return any(file_states.of(self.locate(path)) != state for path, state in files) or any(
            file_states.of_listing(pattern, self.cwd) != names for pattern, names in listings
        )

    def end_watches(self) -> None:
        while self.watches:
            path, watch = self.watches.popitem()
            if overwrites.was_overwritten_unread(watch):
                self.overwritten.add(path)

    def merge(self, inner: "Trace") -> None:
        """Of a part of the call that was traced by itself."""

        def spell(path: str) -> str:
            is_same = inner.cwd == self.cwd or os.path.isabs(path)
            return path if is_same else os.path.join(os.path.relpath(inner.cwd, self.cwd), path)

        for path, state in inner.met.copy().items():
            self.met.setdefault(spell(path), state)
        for pattern, names in inner.listings.copy().items():
            self.listings.setdefault(spell(pattern), names)
        self.opened.update(map(spell, inner.opened.copy()))
        self.overwritten.update(map(spell, inner.overwritten))
        self.is_interrupted |= inner.is_interrupted
        self.written |= inner.written
        self.places |= inner.places
        self.launched |= inner.launched
        self.programs |= inner.programs
        self.variables |= inner.variables
        self.library_variables |= inner.library_variables
        self.launched_at = self.launched_at or inner.launched_at


#: Unset in a thread that a call has started for itself, and None where nothing is to be traced.
_current: ContextVar[Trace | None] = ContextVar("trace")
_active: list[Trace] = []
#: The files and the environment behind what each function under `lru_cache` holds, by the id of
#: its code. Only the first call to need them is seen to read them.
_behind_caches: dict[int, tuple[Trace, dict[str, str], CodeType]] = {}
_clearing = threading.Lock()


def current() -> Trace | None:
    return _current.get(None)


@contextmanager
def traced(trace: Trace | None) -> Iterator[None]:
    """With None, what the block does is no part of any call."""
    if trace:
        _listen()
        _active.append(trace)
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)
        if trace:
            _active[:] = [other for other in _active if other is not trace]
            trace.end_watches()


@contextmanager
def with_caches(trace: Trace, caches: Iterable[Any]) -> Iterator[None]:
    """As `traced`, for a call that reaches these functions under `lru_cache`."""
    _listen()
    with traced(None), _clearing:
        behind = [_fresh(cached, trace.cwd) for cached in caches]
    try:
        with traced(trace):
            yield
    finally:
        for other in behind:
            trace.merge(other)


def _fresh(cached: Any, cwd: str) -> Trace:
    """Clears the cache, unless all that it holds is known to come from inputs as they are now."""
    code = inspect.unwrap(cached).__code__
    if id(code) in _behind_caches:
        known, env, _ = _behind_caches[id(code)]
        is_set_alike = all(os.getenv(name) == env.get(name) for name in known.variables.copy())
        if is_set_alike and not known.has_changed():
            return known
    known = Trace(cwd, watches_files=False)
    _behind_caches[id(code)] = known, dict(os.environ), code
    cached.cache_clear()
    return known


def _caches_under_way(frame: FrameType | None) -> Iterator[Trace]:
    while frame and _behind_caches:
        if known := _behind_caches.get(id(frame.f_code)):
            yield known[0]
        frame = frame.f_back


def note_launch(argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> None:
    """For a program that another process starts on the call's behalf."""
    sys.audit("mpicluster.launch", argv, cwd, env)


@cache
def _listen() -> None:
    """Only once a call is traced, as a hook can never be removed."""
    sys.addaudithook(_hear)
    variables.audit_reads()


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _HANDLERS or not (_active or _behind_caches):
        return
    try:
        if (own := _current.get()) is None:
            return
        traces = [own]
    except LookupError:
        # Whose thread it is cannot be known, so what it reads counts for all.
        thread = threading.current_thread()
        is_housekeeping = thread.name.startswith(("MainThread", "Dask", "mpicluster", "asyncio"))
        own, traces = None, [] if is_housekeeping else _active.copy()
    caller = sys._getframe(1)
    with traced(None), suppress(TypeError, ValueError, OSError):  # the call itself meets those
        for trace in (*traces, *_caches_under_way(caller)):
            _HANDLERS[event](_Event(trace, caller, is_certain=trace is own), *arguments)


@dataclass
class _Event:
    trace: Trace
    caller: FrameType
    #: It is known to be this call's doing.
    is_certain: bool

    def _path(self, path: Any) -> str:
        return self.trace.spell(os.fsdecode(path))

    def _library_call(self) -> tuple[str, str]:
        """The package that has caused it, past Python's helpers for paths; and the helper."""
        frame, helper = self.caller, ""
        while (package := _package(frame)) in _PASSING_THROUGH and frame.f_back:
            frame, helper = frame.f_back, f"{package}.{frame.f_code.co_name}"
        return package, helper

    def open(self, path: Any, _mode: object, flags: int) -> None:
        if isinstance(path, int):
            return
        if self._library_call()[0].startswith(_READERS_OF_CODE):
            if _is_loaded_by_path(self.caller):
                self.read(source_from_cache(path) if str(path).endswith(".pyc") else path)
            return
        if flags & (_WRITING | os.O_RDWR) and not flags & os.O_APPEND and self.is_certain:
            self.trace.places.add(self._path(path))
        if not flags & _WRITING:
            self.trace.read(self._path(path))
        if flags & (_WRITING | os.O_RDWR):
            self.write(path)

    def read(self, path: Any) -> None:
        self.trace.read(self._path(path))

    def write(self, path: Any, *_: object) -> None:
        if self.is_certain and not self._library_call()[0].startswith(_READERS_OF_CODE):
            self.trace.write(self._path(path))

    def rename(self, source: Any, target: Any, *_: object) -> None:
        self.write(source)
        self.write(target)

    def symlink(self, source: Any, link: Any, *_: object) -> None:
        folder = os.path.dirname(os.fsdecode(link))
        self.read(os.path.join(folder, os.fsdecode(source)))

    def list(self, folder: Any) -> None:
        package, helper = self._library_call()
        is_glob = helper.startswith(("glob", "pathlib")) and not helper.endswith(
            ("iterdir", "walk")
        )
        if not (is_glob or isinstance(folder, int) or package.startswith(_READERS_OF_CODE)):
            self.glob_in(folder or "", "*")

    def glob(self, pattern: Any, _recursive: bool, root: Any, _descriptor: object) -> None:
        self.glob_in(root or "", pattern)

    def glob_in(self, folder: Any, pattern: Any) -> None:
        self.trace.list(self._path(os.path.join(glob.escape(os.fsdecode(folder)), pattern)))

    def getenv(self, key: Any) -> None:
        name, frame = os.fsdecode(key), self.caller.f_back
        while frame and _package(frame) in _PASSING_VARIABLES_ON:
            frame = frame.f_back
        if frame is None or installation.has_globals(frame.f_globals):
            self.trace.library_variables.add(name)
            return
        self.trace.variables.add(name)
        if (value := variables.input_of(name, os.environ)) and os.path.isfile(value):
            self.trace.meet(self._path(value))  # a C library may read it

    def assign(self, name: bytes, value: bytes | None = None) -> None:
        if self.is_certain:
            text = None if value is None else os.fsdecode(value)
            self.trace.assignments.note(os.fsdecode(name), text)

    def launch(self, argv: Any, cwd: Any, env: Mapping[str, str] | None) -> None:
        words = [os.fsdecode(word) for word in ([argv] if isinstance(argv, str) else argv)]
        self.trace.launch(words, os.fsdecode(cwd or ""), os.environ if env is None else env)


def _is_loaded_by_path(frame: FrameType) -> bool:
    """By a loader's `exec_module`, with no import that the code would show."""
    names = [each.f_code.co_name for each, _ in islice(walk_stack(frame), 6)]
    return "exec_module" in names and "_load_unlocked" not in names


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _Event.open,
    "ctypes.dlopen": _Event.read,
    "sqlite3.connect": lambda event, path: event.trace.meet(event._path(path)),
    "os.remove": _Event.write,
    "os.truncate": _Event.write,
    "os.rename": _Event.rename,
    "os.symlink": _Event.symlink,
    "os.link": lambda event, source, *_: event.read(source),
    "os.listdir": _Event.list,
    "os.scandir": _Event.list,
    "glob.glob/2": _Event.glob,
    "pathlib.Path.glob": _Event.glob_in,
    "pathlib.Path.rglob": lambda event, folder, name: event.glob_in(folder, f"**/{name}"),
    "mpicluster.getenv": _Event.getenv,
    "os.putenv": _Event.assign,
    "os.unsetenv": _Event.assign,
    "subprocess.Popen": lambda event, _, argv, cwd, env: event.launch(argv, cwd, env),
    "os.system": lambda event, line: event.launch(["sh", "-c", line], None, None),
    "mpicluster.launch": _Event.launch,
}
