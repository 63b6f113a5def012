"""This user's list of clusters: one small file for each, moved aside when it has ended, so that
finding the live ones does not slow down with the years."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from ..base import files
from ..base.notices import warn_once
from ..base.processes import identity
from ..base.records import read, to_json
from ..errors import ClusterError, ClusterNotFound
from .formats import FORMAT, ListEntry
from .record import Record


def _list_folder(ended: bool) -> Path:
    return files.home() / "clusters" / ("ended" if ended else "live")


def add(record: Record) -> None:
    files.make_folders(files.home(), 0o700)
    for ended in (True, False):
        files.make_folders(_list_folder(ended), 0o700)
    request = record.request
    entry = ListEntry(str(record.folder), FORMAT, request.name, request.tags, request.system)
    files.replace(_list_folder(False) / f"{record.id}.json", to_json(entry))


def mark_ended(cluster_id: str) -> None:
    with suppress(OSError):  # another process was first, or it is only slower next time
        os.rename(*(_list_folder(ended) / f"{cluster_id}.json" for ended in (False, True)))


def forget(cluster_id: str) -> None:
    for ended in (False, True):
        (_list_folder(ended) / f"{cluster_id}.json").unlink(missing_ok=True)


def entries(*, ended_too: bool) -> dict[str, ListEntry]:
    """By the clusters' ids."""
    found = {}
    for list_folder in map(_list_folder, (False, True) if ended_too else (False,)):
        for name in files.names(list_folder):
            try:
                if not name.startswith(".") and (entry := read(list_folder / name, ListEntry)):
                    found[name.removesuffix(".json")] = entry
            except ClusterError as error:
                warn_once(f"skipped: {error}")
    return found


class Unreadable(NamedTuple):
    """A cluster whose folder was deleted, renamed or damaged."""

    id: str
    entry: ListEntry
    problem: str

    @property
    def workdir(self) -> Path:
        return Path(self.entry.folder).parent


def read_all(*, ended_too: bool = False) -> tuple[list[Record], list[Unreadable]]:
    """Oldest first; and those that cannot be read, but may still have a job."""
    found, unreadable = [], []
    for cluster_id, entry in entries(ended_too=ended_too).items():
        is_deleted = True
        try:
            record = Record.in_folder(Path(entry.folder))
            if record.request and record.launches():
                found.append(record)
                continue
            problem = f"The files of its jobs are gone from {entry.folder}."
        except ClusterNotFound:
            problem = f"There is no record of {entry.folder}."
        except (ClusterError, OSError) as error:
            problem, is_deleted = f"{str(error).rstrip('.')}.", False
        if (_list_folder(False) / f"{cluster_id}.json").exists():
            unreadable.append(Unreadable(cluster_id, entry, problem))
        elif not is_deleted:  # to delete an ended cluster's folder is no fault
            warn_once(f"skipped: {problem}")
    return sorted(found, key=lambda record: record.stored.submitted), unreadable


def records(*, ended_too: bool = False) -> list[Record]:
    found, unreadable = read_all(ended_too=ended_too)
    for cluster in unreadable:
        command = shlex.join(["mpicluster", "stop", str(cluster.workdir)])
        warn_once(f"skipped: {cluster.problem} If it still has a job, `{command}` ends it.")
    return found


@contextmanager
def starting(name: str, longest: float) -> Iterator[None]:
    """Lets one process at a time start a cluster of this name. A claim that is older than
    `longest`, or whose process is gone, is passed over."""
    folder, host = files.home() / "clusters" / "starting", os.uname().nodename
    files.make_folders(files.home(), 0o700)
    files.make_folders(folder, 0o700)
    path = folder / f"{crc32(os.fsencode(name)):08x}"
    while not files.claim(path, f"{host} {os.getpid()} {identity(os.getpid())} {time.time()}"):
        if words := (files.read_text(path) or "").split():
            is_dead = words[0] == host and identity(int(words[1])) != words[2]
            is_dead = is_dead and files.read_text(path) == " ".join(words)  # not just finished
            if is_dead or time.time() - float(words[3]) > longest:
                path = path.with_name(f"{crc32(' '.join(words).encode()):08x}")
        time.sleep(0.1)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
