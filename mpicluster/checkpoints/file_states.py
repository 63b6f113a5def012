"""What a file or a listing is like, in a form that can be compared later and on another node."""

import glob
import hashlib
import os
import stat
import time
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from ..base import frozen_modules
from ..base.passing import past_hiccups
from ..base.units import MIB

#: Ends the name of the folder that holds one function's results.
RESULTS_SUFFIX = ".mpicluster"
#: Up to this size a file counts by its content, and beyond it by its size and time.
SMALL = 16 * MIB
#: A file that is younger could change again within one tick of its file system's clock.
_SETTLED_SECONDS = 3
#: For so many words, listing the folder costs less than asking for each.
_MANY = 256
_LONGEST_PATH = 4096


class State(NamedTuple):
    #: Equal for files that count as the same.
    content: str
    size: int
    #: Changes with any write, but holds only on this node.
    stamp: tuple[int, int]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _hash(path: str, size: int) -> str:
    with open(path, "rb") as file:
        return _digest(file.read(size))


@lru_cache(maxsize=2**16)
def _settled_hash(path: str, size: int, _stamps: object) -> str:
    return _hash(path, size)


def of(path: str) -> State | None:
    """None if there is no such file. Pipes and devices are none."""
    try:
        if (source := frozen_modules.source_of(path)) is not None:  # the code that runs here
            return State(_digest(source), len(source), (0, 0))
        return _state(path)
    except (OSError, ValueError):
        return None


@past_hiccups
def _state(path: str) -> State | None:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        return None
    stamp = found.st_ino, found.st_mtime_ns
    if found.st_size > SMALL or not os.access(path, os.R_OK):
        # A link may be pointed at another file of the same size and second.
        target = os.path.relpath(os.path.realpath(path), os.path.realpath(os.path.dirname(path)))
        content = f"{found.st_size} bytes at {found.st_mtime_ns} in {target}"
    elif time.time() - found.st_ctime > _SETTLED_SECONDS:
        with open(path, "rb") as file:  # which makes NFS ask its server
            found = os.fstat(file.fileno())
        content = _settled_hash(path, found.st_size, (found.st_dev, stamp, found.st_ctime_ns))
    else:
        content = _hash(path, SMALL)
    return State(content, found.st_size, stamp)


def was_appended_to(path: str, before: State, after: State) -> bool:
    if after.size <= before.size or after.stamp[0] != before.stamp[0]:
        return False
    return before.size > SMALL or _hash(path, before.size) == before.content


def matches(pattern: str, cwd: str) -> list[str]:
    """As the pattern spells them."""
    found = glob.glob(pattern, root_dir=cwd, recursive=True)
    return sorted(name for name in found if not is_cache(name))


def is_cache(path: str) -> bool:
    """Compiled modules and stored results are nobody's input."""
    return any(part in f"{path}/" for part in ("__pycache__/", f"{RESULTS_SUFFIX}/"))


def of_listing(pattern: str, cwd: str) -> str:
    return _digest(os.fsencode("\0".join(matches(pattern, cwd))))


def possible_paths(words: Collection[str], cwd: str) -> list[str]:
    short = [word for word in words if 0 < len(word) < _LONGEST_PATH and "\n" not in word]
    if len(short) > _MANY:
        starts = {"", ".", "..", "~", *os.listdir(cwd)}
        short = [word for word in short if word.partition(os.sep)[0] in starts]
    return [os.path.expanduser(word) if word[0] == "~" else word for word in short]
