"""Helpers for tests that start clusters."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

#: Not under /tmp, which a site's nodes cannot see.
BASE = Path(os.environ.get("MPICLUSTER_TEST_DIR") or Path.home() / ".cache/mpicluster-tests")
ROOT = Path(__file__).parent.parent
#: Generous, since a loaded machine must not fail a test. Nothing waits this long when all is well.
PATIENCE = 150


def until(condition, timeout=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.2)
    return value


def until_fabric_is_up(*nodes):
    """The kernel takes up to a second to notice a carrier, and a job can start in less."""
    commands = [["ip", "-n", node, "link", "show", "ib0"] for node in nodes]
    until(lambda: all("state UP" in _run(command, 0).stdout for command in commands))


def _run(command, status):
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def python(code, status=0):
    """Run it in a new process. A status of None accepts any."""
    return _run([sys.executable, "-c", textwrap.dedent(code)], status)


def cli(*arguments, status=0):
    return _run([sys.executable, "-m", "mpicluster", *map(str, arguments)], status)


@contextmanager
def driver(code):
    """A process that runs the code and then waits. It is killed with SIGKILL at the block's end."""
    code = textwrap.dedent(code) + "\nprint('ready', flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def onlooker():
    """The test's only cluster, through a handle that does not keep it alive."""
    from mpicluster import MPICluster

    (cluster,) = MPICluster.list(all=True)
    return cluster


def ended(cluster, timeout=PATIENCE):
    """The snapshot, once none of its jobs is left."""

    def last():
        info = cluster.info()
        return all(job.state == "ended" for job in info.jobs) and info

    return until(last, timeout)


def fake_command(monkeypatch, name, body):
    """Put a shell script before the command, which it can call as $REAL."""
    import shutil

    folder = Path.cwd() / "fake-bin"
    folder.mkdir(exist_ok=True)
    others = [place for place in os.get_exec_path() if place != str(folder)]
    real = shutil.which(name, path=os.pathsep.join(others))
    (folder / name).write_text(f"#!/bin/bash\nREAL={real}\n{textwrap.dedent(body)}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), *others]))
    return folder / name
