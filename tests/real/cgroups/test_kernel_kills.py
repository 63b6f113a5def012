"""The kernel kills a task's own program for memory."""

import subprocess
import sys

import pytest
from distributed import Client
from support import until

GREEDY = [sys.executable, "-c", "block = b'x' * (900 * 2**20)"]


def test_the_ladder_is_climbed(start):
    cluster = start(memory=["700M", "2G"], head="here")
    assert Client(cluster).submit(subprocess.check_call, GREEDY).result() == 0
    assert cluster.attempts[0].cause == "out of memory"
    assert cluster.attempts[-1].resources.memory == 2 * 2**30


def test_with_no_ladder_the_error_names_the_cause(start):
    client = Client(start(memory="700M"))
    with pytest.raises(subprocess.CalledProcessError, match=r"out of memory.*memory=\[") as raised:
        client.submit(subprocess.check_call, GREEDY).result()
    assert raised.value.returncode == -9
    with pytest.raises(subprocess.CalledProcessError, match=r"^Command"):
        client.submit(subprocess.check_call, ["false"]).result()


def test_a_kill_that_fails_no_task_is_announced(start):
    cluster = start(memory="700M")
    assert Client(cluster).submit(subprocess.call, GREEDY).result() == -9
    assert "the kernel killed a program" in until(lambda: cluster.info().notices)[0]
