"""A program that is missed at a job's SIGTERM gets no time to save its state."""

import os
import signal
import subprocess
import sys

import pytest
from support import until

from mpicluster.base.processes import identity
from mpicluster.hosting import wrapper

ADOPTER = """
import subprocess, sys, time
from mpicluster.base.processes import adopt_orphans
adopt_orphans()
subprocess.Popen(["sh", "-c", "sh -c 'sleep 999 & echo $PPID $$ $!; wait' & wait"])
time.sleep(999)
"""


@pytest.fixture
def line():
    """The ids of a process that adopts orphans, and of its child, grandchild and so on."""
    with subprocess.Popen([sys.executable, "-c", ADOPTER], stdout=subprocess.PIPE) as adopter:
        pids = [adopter.pid, *map(int, adopter.stdout.readline().split())]
        yield pids
        wrapper.send_signal(pids[::-1], signal.SIGKILL)


def test_parents_come_first(line):
    assert wrapper.descendants(line[0]) == line[1:]


@pytest.mark.parametrize("ending", [[1], [2], [1, 2]])
def test_a_program_is_found_though_its_parents_end_during_the_look(line, ending, monkeypatch):
    doomed, threads = [line[index] for index in ending], wrapper.threads

    def end_when_reached(pid):
        if pid in doomed:
            os.kill(pid, signal.SIGKILL)
            until(lambda: not identity(pid))
        return threads(pid)

    monkeypatch.setattr(wrapper, "threads", end_when_reached)
    assert line[-1] in wrapper.descendants(line[0])
