"""Why a job ended, from the batch system's word, the job's log and its own record."""

import pytest

from mpicluster import MPICluster

CANCELLED = "slurmstepd-node2: error: *** JOB 1 ON node2 CANCELLED AT 10:00 ***"
OUT_OF_MEMORY = "slurmstepd-node2: error: StepId=1.0 exceeded memory limit, being killed"


@pytest.mark.parametrize(
    ("seconds", "listed_as", "end", "cause", "words"),
    [
        (60, "finished", {"status": 0}, "finished", "finished after 1:00"),
        (60, None, {"status": 0}, "finished", "finished after 1:00"),
        (60, "crash", {"status": 139, "log": "Segmentation fault"}, "crash", "SIGSEGV"),
        (60, "crash", {"status": 137, "log": OUT_OF_MEMORY}, "out of memory", "on node2"),
        (60, "finished", {"status": 0, "log": OUT_OF_MEMORY}, "out of memory", "on node2"),
        (60, "node failure", {"status": 0}, "node failure", "node failure"),
        (60, "preempted", {"status": 143, "signal": "TERM"}, "preempted", "preempted"),
        (60, None, {"status": 143, "signal": "TERM"}, "cancelled", "by a user"),
        (600, None, {"status": 143, "signal": "TERM"}, "walltime", "00:10:00"),
        (600, "walltime", {}, "walltime", "00:10:00"),
        (600, "walltime", {"status": 137, "log": OUT_OF_MEMORY}, "walltime", "00:10:00"),
        (60, "cancelled", {"status": 137, "log": OUT_OF_MEMORY}, "cancelled", "by a user"),
        (60, None, {"status": 137, "log": f"{CANCELLED}\n{OUT_OF_MEMORY}"}, "cancelled", "user"),
        (900, None, {"status": 139}, "crash", "SIGSEGV"),
    ],
)
def test_the_cause_of_an_end(in_memory, seconds, listed_as, end, cause, words):
    cluster = in_memory.cluster()
    in_memory.start("1")
    in_memory.clock.sleep(seconds)
    in_memory.end("1", listed_as, **end)
    info = cluster.info()
    assert info.cause == cause
    assert words in info.reason


def test_a_job_that_fails_before_its_workers_join_could_not_start(in_memory):
    cluster = in_memory.cluster()
    in_memory.start("1", up=False)
    in_memory.end("1", "crash", status=127, log="line 9: python: command not found")
    in_memory.clock.sleep(60)
    info = cluster.info()
    assert (info.cause, info.log_lines) == (
        "could not start",
        ("line 9: python: command not found",),
    )


def test_accounting_tells_what_the_listing_has_forgotten(in_memory):
    in_memory.cluster()
    in_memory.start("1")
    in_memory.end("1", "preempted")
    in_memory.accounting["1"] = in_memory.listed.pop("1")
    in_memory.clock.sleep(600)
    assert MPICluster.load().info().cause == "preempted"
