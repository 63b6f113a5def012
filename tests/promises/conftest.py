import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import BASE, ROOT

LAST_RELEASE = "80625d1"


def install(source, target):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)


@pytest.fixture(scope="session")
def release(need):
    """The folder into which the last release is installed."""
    command = ["git", "-C", ROOT, "archive", LAST_RELEASE]
    archive = subprocess.run(command, capture_output=True) if shutil.which("git") else None
    need("history", archive and archive.returncode == 0)
    BASE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BASE) as place:
        subprocess.run(["tar", "-x", "-C", place], input=archive.stdout, check=True)
        install(place, Path(place, "installed"))
        yield Path(place, "installed")
