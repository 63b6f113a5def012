"""This user's list of clusters: one small file for each, moved aside when it has ended, so that
finding the live ones does not slow down with the years."""

import os
from contextlib import suppress
from pathlib import Path

from ..base import files
from ..base.errors import ClusterError, ClusterNotFound
from ..base.notices import logger
from ..base.records import read, to_json
from .formats import FORMAT, ListEntry
from .record import Record


def _list_folder(ended: bool) -> Path:
    return files.home() / "clusters" / ("ended" if ended else "live")


def add(record: Record) -> None:
    files.home().mkdir(mode=0o700, parents=True, exist_ok=True)
    for ended in (True, False):
        _list_folder(ended).mkdir(mode=0o700, parents=True, exist_ok=True)
    entry = ListEntry(str(record.folder), FORMAT)
    files.replace(_list_folder(False) / f"{record.id}.json", to_json(entry))


def mark_ended(record: Record) -> None:
    with suppress(OSError):  # another process was first, or it is only slower next time
        os.rename(
            _list_folder(False) / f"{record.id}.json", _list_folder(True) / f"{record.id}.json"
        )


def forget(cluster_id: str) -> None:
    for ended in (False, True):
        (_list_folder(ended) / f"{cluster_id}.json").unlink(missing_ok=True)


def entries(*, ended_too: bool) -> dict[str, Path]:
    """Each cluster's id and folder."""
    found = {}
    for list_folder in map(_list_folder, (False, True) if ended_too else (False,)):
        for name in files.names(list_folder):
            try:
                if not name.startswith(".") and (entry := read(list_folder / name, ListEntry)):
                    found[name.removesuffix(".json")] = Path(entry.folder)
            except ClusterError as error:
                logger.warning(f"skipped: {error}")
    return found


def records(*, ended_too: bool = False) -> list[Record]:
    """Oldest first. One that cannot be read does not hide the others."""
    found = []
    for cluster_id, folder in entries(ended_too=ended_too).items():
        try:
            found.append(Record.in_folder(folder))
        except ClusterError as error:
            is_deleted = isinstance(error, ClusterNotFound)
            if not is_deleted or (_list_folder(False) / f"{cluster_id}.json").exists():
                logger.warning(f"skipped: {error}")
    return sorted(found, key=lambda record: record.stored.submitted)
