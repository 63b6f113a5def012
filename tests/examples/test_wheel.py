"""The package as pip builds and installs it."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from support import ROOT, onlooker


def test_the_wheel_runs_the_example_outside_the_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "tests")
    shutil.copytree(ROOT, "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "./source"], check=True)
    shutil.copy("source/examples/climatology.py", folder)
    shutil.rmtree("source")

    # It borrows our dependencies. A folder named in a .pth file brings no editable install along.
    venv.create("fresh")
    (packages,) = Path("fresh").glob("lib/*/site-packages")
    (wheel,) = Path().glob("*.whl")
    subprocess.run([*pip, "--python", "fresh/bin/python", "install", *offline, wheel], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    library = [f"--env=MPI4PY_LIBMPI={path}" for path in Path(sys.prefix).glob("lib/libmpi.so.*")]

    command = ["fresh/bin/mpicluster", "run", "climatology.py", *library[:1]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert "Jul  23.9 C" in done.stdout, done.stderr
    assert str(folder / "fresh/bin/python") in onlooker().job_script
    where = ["fresh/bin/python", "-c", "import mpicluster.templates as t; print(t.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(folder / "fresh"))
