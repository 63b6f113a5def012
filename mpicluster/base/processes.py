"""Tells processes apart, and ends those that we started."""

import os
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import files

_PR_SET_CHILD_SUBREAPER = 36

_OPEN_FILES = 2**17


def allow_open_files() -> int:
    """Raise the soft limit, and return it. It stays bounded, as some programs close every one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # the kernel's own bound is lower
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def identity(pid: int) -> str | None:
    """Return what tells a living process from one that later gets its id. None if it is dead."""
    stat = files.read_kernel_text(Path(f"/proc/{pid}/stat"))
    if stat:
        fields = stat.rpartition(")")[2].split()
        state, start_time = fields[0], fields[19]
        return None if state == "Z" else start_time
    if os.path.exists("/proc/self/stat"):
        return None
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    return None


def end_process(process: "subprocess.Popen[bytes]", patience: float = 0) -> None:
    """Give the process `patience` seconds to end by itself, then terminate it, then kill it."""
    for step, seconds in ((process.poll, patience), (process.terminate, 2), (process.kill, 2)):
        step()
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
            return


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, so that we can still end it."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def exit_status(returncode: int) -> int:
    """Return the status as a shell gives it, also for a process that a signal has ended."""
    return 128 - returncode if returncode < 0 else returncode
