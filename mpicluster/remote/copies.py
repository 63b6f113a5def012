"""The files that a command takes to the centre."""

import io
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from ..base import files, records
from ..base.notices import logger
from ..errors import InvalidRequest
from ..manage import own_modules


def at_centre(path: str) -> str:
    """Return its place below the host's folder. So relative paths hold, and no projects mix."""
    return os.path.abspath(path).lstrip("/")


class Copies:
    def __init__(self) -> None:
        #: The content and the status of each file, by its place at the centre.
        self._files: dict[str, tuple[bytes, os.stat_result]] = {}
        #: Where each is from.
        self._sources: dict[str, str] = {}
        #: Where the centre notes which modules came with the script.
        self.module_list = ""

    @property
    def places(self) -> list[str]:
        return list(self._files)

    def _read(self, path: str, place: str) -> None:
        try:
            self._files[place] = Path(path).read_bytes(), os.stat(path)
        except OSError as error:
            raise InvalidRequest(f"Cannot copy {path}: {error.strerror}.") from None
        self._sources[place] = os.path.abspath(path)

    def add(self, path: str) -> str:
        """Return the word for its copy. An absolute path that is not here is the centre's."""
        if path.startswith(("/", "~", "$")) and not os.path.exists(path):
            return path
        self._read(path, at_centre(path))
        relative = os.path.relpath(path)
        return f"./{relative}" if relative.startswith("-") else relative

    def add_modules(self, script: str, also: list[str]) -> None:
        """Put the user's own modules beside the script, wherever they are found here."""
        folder, name = os.path.split(at_centre(script))
        found = own_modules.of_script(script, also)
        compiled = {key.partition(".")[0] for key in found if not found[key].endswith(".py")}
        for package in sorted(compiled):
            logger.warning(f"{package} has compiled code, so it is not copied. Install it there.")
        places = []
        for module, path in found.items():
            parts = module.split(".")
            if parts[0] not in compiled:
                ending = "/__init__.py" if path.endswith("/__init__.py") else ".py"
                places.append(os.path.join(folder, *parts) + ending)
                self._read(path, places[-1])
        self.module_list = os.path.join(folder, f".{name}.modules")
        listed = b"".join(os.fsencode(place) + b"\0" for place in places)
        self._files[self.module_list] = listed, os.stat(script)

    def add_earlier(self, host: str, folders: Sequence[str]) -> None:
        """Renew what earlier commands have copied from there, as a job could run it unseen."""
        ledger = files.home() / "copied" / f"{quote(host, safe='')}.json"
        earlier = records.read_or_skip(ledger, dict[str, str]) or {}
        earlier = {place: path for place, path in earlier.items() if os.path.isfile(path)}
        for place, path in earlier.items():
            is_inside = any(Path(place).is_relative_to(at_centre(folder)) for folder in folders)
            if is_inside and place not in self._files:
                self._read(path, place)
        files.make_folders(ledger.parent, 0o700)
        files.replace(ledger, records.to_json(earlier | self._sources))

    def archive(self) -> bytes:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for place, (content, status) in self._files.items():
                entry = tarfile.TarInfo(f"files/{place}")
                entry.size, entry.mtime = len(content), int(status.st_mtime)
                entry.mode = status.st_mode & 0o755 | 0o600
                archive.addfile(entry, io.BytesIO(content))
        return packed.getvalue()
