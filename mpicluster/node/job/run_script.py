"""Runs the copy of a script that was made at its submission, as Python would run the original."""

import os
import sys
from pathlib import Path
from types import ModuleType

from ...base import frozen_modules
from ...store.record import MODULE_COPIES


def main(copy: str, original: str, *arguments: str) -> None:
    sys.argv[:] = [original, *arguments]
    if sys.path[-1] == os.getcwd():  # from `python -m`
        sys.path.pop()
    sys.path.insert(0, os.path.dirname(os.path.realpath(original)))
    frozen_modules.use(Path(copy).with_name(MODULE_COPIES))
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = original  # by which it finds the files beside it
    exec(compile(Path(copy).read_bytes(), copy, "exec"), vars(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
