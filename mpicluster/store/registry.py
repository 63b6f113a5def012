"""This user's list of clusters: one small file for each, moved aside when it has ended, so that
finding the live ones does not slow down with the years."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ..base import files
from ..base.errors import ClusterError, ClusterNotFound
from .record import FORMAT, Record


def _list_folder(ended: bool) -> Path:
    return files.home() / "clusters" / ("ended" if ended else "live")


def add(record: Record) -> None:
    files.home().mkdir(mode=0o700, parents=True, exist_ok=True)
    for ended in (True, False):
        _list_folder(ended).mkdir(mode=0o700, parents=True, exist_ok=True)
    entry = {"format": FORMAT, "folder": str(record.folder)}
    files.replace(_list_folder(False) / f"{record.id}.json", files.to_json(entry))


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
                if not name.startswith(".") and (entry := files.read_json(list_folder / name)):
                    found[name.removesuffix(".json")] = Path(entry["folder"])
            except ClusterError as error:
                print(f"mpicluster: skipped: {error}", file=sys.stderr)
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
                print(f"mpicluster: skipped: {error}", file=sys.stderr)
    return sorted(found, key=lambda record: record.stored.get("submitted", 0))
