"""Counts Slurm's commands, wherever they are run."""

import os
import shutil
from pathlib import Path

QUERIES = ("squeue", "sacct", "scontrol", "sinfo")


class Counter:
    def __init__(self, name: str) -> None:
        folder = Path(f"counted-{name}").absolute()
        folder.mkdir()
        self._calls = folder / "calls"
        self._calls.touch()
        for command in QUERIES:
            wrapper = f'#!/bin/sh\necho >>"{self._calls}"\nexec {shutil.which(command)} "$@"\n'
            (folder / command).write_text(wrapper)
            (folder / command).chmod(0o755)
        self.environment = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}

    @property
    def calls(self) -> int:
        return self._calls.stat().st_size
