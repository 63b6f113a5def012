"""Files on a shared file system, where locks cannot be trusted: replace whole, or create once."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from ..errors import ClusterError
from .passing import past_hiccups


def home() -> Path:
    """Return the folder that holds the list of clusters and the default workdirs."""
    moved = os.environ.get("MPICLUSTER_HOME")
    if moved:
        return Path(moved).expanduser().absolute()
    return Path.home() / ".local/state/mpicluster"


def make_folders(folder: Path, mode: int = 0o755) -> None:
    """Make the folder and its parents. Whatever the umask, nobody else can write to them."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(mode, exist_ok=True)


def _create(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}")


@past_hiccups
def replace(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    """Write the file, such that readers get the old content or the new, never a part."""
    temporary = _temporary(path)
    try:
        _create(temporary, content, mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@past_hiccups
def claim(path: Path, content: str | bytes) -> bool:
    """Create the file, whole, unless it exists. Of several that try, one gets True."""
    temporary = _temporary(path)
    try:
        _create(temporary, content)
        try:
            os.link(temporary, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            _create(path, content)  # a file system without hard links
    except FileExistsError:
        # NFS repeats a request whose reply was lost, and then finds our own link in the way.
        return temporary.stat().st_nlink > 1
    finally:
        temporary.unlink(missing_ok=True)
    return True


@past_hiccups
def names(folder: Path) -> list[str]:
    """List a folder, if it exists. That also makes an NFS client forget that a name did not."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError as error:
        raise _unreadable(folder, error) from error


def _unreadable(path: Path, error: OSError) -> ClusterError:
    whose = ". It may be another user's" if isinstance(error, PermissionError) else ""
    return ClusterError(f"Cannot read {path}: {error.strerror}{whose}")


def read_text(path: Path) -> str | None:
    """Return the file's text, or None if there is no such file."""
    try:
        return past_hiccups(Path.read_bytes)(path).decode(errors="surrogateescape")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return None
        raise _unreadable(path, error) from error


def read_kernel_text(path: Path) -> str:
    """Return the text of a file in /proc or /sys, or nothing if its process or cgroup is gone.
    That can also happen once the file is open."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESRCH, errno.ENODEV):
            return ""
        raise _unreadable(path, error) from error


@past_hiccups
def tail(path: Path, size: int = 256 * 1024) -> list[str]:
    """Return the lines in the file's last `size` bytes."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - size))
        return file.read().decode(errors="replace").splitlines()
    return []
