"""Tells processes apart, and ends those that we started."""

import os
import resource
import subprocess
from contextlib import suppress
from pathlib import Path

from . import files

_OPEN_FILES = 2**17


def allow_open_files() -> int:
    """Raises the soft limit, and returns it. Not without bound: some programs close every one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # the kernel's own bound is lower
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def identity(pid: int) -> str | None:
    """Tells a living process from one that later gets its id."""
    if stat := files.read_text(Path(f"/proc/{pid}/stat")):
        fields = stat.rpartition(")")[2].split()
        return None if fields[0] == "Z" else fields[19]
    if os.path.exists("/proc/self/stat"):
        return None
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    return None


def end_process(process: "subprocess.Popen[bytes]", patience: float = 0) -> None:
    for step, seconds in ((process.poll, patience), (process.terminate, 2), (process.kill, 2)):
        step()
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
            return
