"""One function's stored results, in format 2. docs/checkpoints.md describes the files."""

import json
import os
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
from msgspec import Struct

from ..base import files, records
from . import file_states, installation
from .dependencies import Dependencies
from .file_states import RESULTS_SUFFIX, State
from .fingerprints import of_atoms
from .identity import Identity
from .reach import class_name

FORMAT = 2
#: A part that nobody has written to for so long was left by a killed writer.
_ABANDONED_SECONDS = 3600
Classes = Mapping[str, Callable[[], type] | None]


class Header(Struct):
    format: int
    call: str
    stored: str
    #: The digest of each function, class and value, by its name.
    code: dict[str, str]
    files: Dependencies


class Slot:
    """Where one call's result is kept. Its other variants lie beside it."""

    def __init__(self, folder: str, name: str, call: Identity) -> None:
        self._results = os.path.join(folder, name + RESULTS_SUFFIX)
        self._shard = os.path.join(self._results, call.key[:2])
        self._stem, self._classes = f"{call.label}-{call.key}", call.reached.classes
        self.path = self._path_of(call.variant)

    def _path_of(self, variant: str) -> str:
        return os.path.join(self._shard, f"{self._stem}-{variant}.pickle")

    def _note_of(self, path: str) -> Path:
        return Path(self._results, "patched", of_atoms(os.path.normpath(path)).hex()[:32])

    def as_left(self, path: str) -> State | None:
        """How the last call of this function left a file that it had patched."""
        return records.read_or_skip(self._note_of(path), State)

    def note_patched(self, paths: Iterable[str], cwd: str) -> None:
        for path in paths:
            if state := file_states.of(os.path.join(cwd, path)):
                files.make_folders(self._note_of(path).parent)
                files.replace(self._note_of(path), records.to_json(state._asdict()), mode=0o644)

    def remove(self, variant: str) -> None:
        Path(self._path_of(variant)).unlink(missing_ok=True)

    def read_value(self, file: BinaryIO) -> Any:
        """After `read_header`."""
        file.read(len(pickle.POP))
        return _Loader(file, self._classes).load()

    def variants(self) -> dict[str, Header]:
        """Of this call, under any code. The newest comes first."""
        found = {}
        for name in files.names(Path(self._shard)):
            if name.startswith(self._stem):
                with suppress(Exception), open(os.path.join(self._shard, name), "rb") as file:
                    found[name.removesuffix(".pickle").rpartition("-")[2]] = read_header(file)
        return dict(sorted(found.items(), key=lambda item: item[1].stored, reverse=True))

    def prepare(self) -> None:
        for folder in (self._shard, os.path.join(self._results, "parts")):
            files.make_folders(Path(folder))

    def write(self, header: Header, value: object) -> None:
        """Readers get all of it or nothing, also after a node has crashed."""
        self.prepare()
        parts = Path(self._results, "parts")
        self._remove_left(parts)
        part = parts / f"{os.path.basename(self.path)}.{os.urandom(6).hex()}"
        try:
            with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                # As text that a pickle drops, so that both `head -n 1` and `pickle.load` work.
                file.write(pickle.UNICODE + records.to_json(header).encode() + pickle.POP)
                _Dumper(file, self._classes).dump(value)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # a later writer of this result has taken over
                os.replace(part, self.path)
        finally:
            part.unlink(missing_ok=True)

    def _remove_left(self, parts: Path) -> None:
        for name in files.names(parts):
            with suppress(OSError):
                is_abandoned = time.time() - (parts / name).stat().st_mtime > _ABANDONED_SECONDS
                if is_abandoned or name.startswith(os.path.basename(self.path)):
                    (parts / name).unlink()


def read_header(file: BinaryIO) -> Header:
    fields = json.loads(file.readline().removeprefix(pickle.UNICODE))
    header: Header = records.check(fields, Header, "its first line")
    if header.format != FORMAT:
        raise ValueError("it is from a newer mpicluster")
    return header


def own_class(name: str) -> type:
    """Pickles hold this name. Our own loader finds the class among what the function reaches."""
    import pkgutil

    found: type = pkgutil.resolve_name(name)
    return found


def set_state_and_attributes(value: Any, both: tuple[object, dict[str, object]]) -> None:
    """Pickles hold this name."""
    state, attributes = both
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    vars(value).update(attributes)


class _Dumper(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, classes: Classes) -> None:
        super().__init__(file, protocol=5)
        self._classes = classes

    def reducer_override(self, value: Any) -> Any:
        # A copy of the script's class would not be equal to the class of its next run.
        if isinstance(value, type) and self._classes.get(class_name(value)):
            return own_class, (class_name(value),)
        if _pickle_drops_attributes(value):
            make, arguments, state, items, pairs = (*value.__reduce_ex__(5), None, None, None)[:5]
            return make, arguments, (state, vars(value)), items, pairs, set_state_and_attributes
        return super().reducer_override(value)


def _pickle_drops_attributes(value: object) -> bool:
    """As for a subclass of an array, which is pickled by a class that has no attributes."""
    kind = type(value)
    if isinstance(value, type | BaseException) or installation.has_class(kind):
        return False
    pickler = next(b for b in kind.__mro__ if {"__reduce__", "__reduce_ex__"} & vars(b).keys())
    has_attributes = bool(getattr(value, "__dict__", None))
    return has_attributes and pickler is not object and not pickler.__dictoffset__


class _Loader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, classes: Classes) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._own_class if found is own_class else found

    def _own_class(self, name: str) -> type:
        getter = self._classes.get(name)
        return getter() if getter else own_class(name)
