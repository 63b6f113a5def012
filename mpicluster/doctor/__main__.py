"""The commands that the doctor's job and its launcher run. They are not for users."""

import os
import sys
from pathlib import Path


def main(role: str, folder: str) -> None:
    if role == "launch":
        from ..store.record import Launch
        from .probe import Probe

        Probe(Launch.open(Path(folder))).run()
    else:
        from . import ranks

        {"survey": ranks.survey, "imports": ranks.imports, "world": ranks.world}[role](Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # exit handlers would wait for MPI's other ranks
