import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import PATIENCE

from mpicluster.checkpoints import outcomes


class Project:
    """A user's folder, whose script runs in a new process each time."""

    def __init__(self):
        self.seed = 0

    def write(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        assert old in Path(name).read_text()
        Path(name).write_text(Path(name).read_text().replace(old, new))

    def run(self):
        """What the script printed, and what its calls noted in the file `calls`."""
        self.seed += 1
        Path("calls").write_text("")
        env = os.environ | {"PYTHONHASHSEED": str(self.seed), "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [sys.executable, "script.py"], capture_output=True, text=True, env=env, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stderr
        self.said = done.stderr
        return done.stdout.strip(), sorted(Path("calls").read_text().split())


@pytest.fixture
def project(folder):
    return Project()


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """Gives the notices of this process's checkpoints since it was last called."""
    texts = []
    monkeypatch.setattr(outcomes, "_log", texts.append)
    monkeypatch.setattr(outcomes, "_listeners", {})

    def take():
        outcomes.listener().tell_all()
        taken, texts[:] = texts.copy(), []
        return taken

    return take
