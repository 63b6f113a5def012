"""`mpicluster.task`, outside a cluster and in one."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import dask.array
import mpi_tasks
import numpy
import pytest
import tasks
from distributed import Client, wait
from mpi_tasks import are_gone, let_go, started, waiting
from support import cli, ended, onlooker, python, until

import mpicluster
from mpicluster import (
    AttemptsExhausted,
    ClusterError,
    ClusterTimeout,
    InvalidRequest,
    checkpoint,
    mpi,
    task,
)
from mpicluster.base.units import MIB


def test_a_warm_process_does_not_keep_an_old_environment(monkeypatch):
    read = task(lambda: os.environ["DT"])
    for step in "12":
        monkeypatch.setenv("DT", step)
        assert read() == step


def test_it_returns_the_value_from_a_process_that_stays_warm():
    own = task(os.getpid)
    assert own() == own() != os.getpid()


def test_an_error_arrives_as_it_is_and_a_crash_is_named():
    with pytest.raises(ZeroDivisionError):
        task(lambda: 1 / 0)()
    with pytest.raises(ClusterError, match="it was killed by SIGSEGV"):
        task(signal.raise_signal)(signal.SIGSEGV)


def test_a_scripts_task_may_start_a_pool_over_its_own_functions():
    code = """
        import multiprocessing, mpicluster
        def square(n):
            return n * n
        @mpicluster.task(cores=2)
        def total(numbers):
            with multiprocessing.Pool(2) as pool:
                return sum(pool.map(square, numbers))
        print(total(range(4)))
    """
    assert python(code).stdout == "14\n"


def test_a_modules_task_is_found_by_its_name_with_what_cannot_be_pickled():
    Path("science.py").write_text(
        "import mpicluster, threading\nLOCK = threading.Lock()\n"
        "@mpicluster.task(cores=1)\n@mpicluster.checkpoint(folder='done')\n"
        "def fit(n):\n    with LOCK:\n        return -n\n"
    )
    assert (
        python("import science; print(science.fit(3), science.fit.is_stored(3))").stdout
        == "-3 True\n"
    )


def test_a_timeout_ends_it_with_its_children():
    with pytest.raises(ClusterTimeout, match="timed out after 1 s"):
        task(subprocess.run, timeout=1)(waiting("child"))
    assert are_gone([int(path.read_text()) for path in Path().glob("child.*")])


def test_it_climbs_its_own_ladder_and_then_names_its_peak_and_its_request():
    assert task(mpi_tasks.hold_memory, memory=["60M", "400M"])(100) == 100
    with pytest.raises(AttemptsExhausted, match=r"had reached \d.*M, and had asked for 60M"):
        task(mpi_tasks.hold_memory, memory="60M")(100)


def test_what_one_call_leaves_in_memory_is_not_held_against_another_function():
    task(lambda: vars(sys).update(left=b"x" * 80 * MIB), memory="150M")()
    assert task(mpi_tasks.hold_memory, memory="150M")(80) == 80


def test_its_needs_do_not_count_for_a_checkpoint():
    checkpoint(abs, "done")(-1)
    assert checkpoint(task(abs, cores=2), "done").is_stored(-1)


def test_a_call_inside_it_has_only_its_cores():
    with pytest.raises(InvalidRequest, match=r"needs 2 cores.* own process, which has 1"):
        task(lambda: mpi.run(["true"], ranks=2))()


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ({"cores": 0}, "cores: 0 is not a whole number"),
        ({"memory": 4}, "memory: 4 is not an amount of memory with a unit"),
        ({"memory": ["4G", "1G"]}, "the smallest first"),
        ({"gpus": 1.5}, "gpus: 1.5"),
        ({"timeout": []}, "timeout: "),
    ],
)
def test_bad_needs_are_named(needs, words):
    with pytest.raises(InvalidRequest, match=words):
        task(abs, **needs)


def test_it_combines_with_submit_map_delayed_and_arrays(local):
    cluster = local.start(cpus_per_task=2)
    client, where = Client(cluster), task(lambda *_: os.getpid())
    (worker,) = client.run(os.getpid).values()
    blocks = dask.array.zeros(2, chunks=1).map_blocks(
        task(lambda b: b + os.getpid()), meta=numpy.zeros(0)
    )
    pids = [
        client.submit(partial(where, 1)).result(),
        *client.gather(client.map(where, range(3))),
        dask.delayed(where)(dask.delayed(abs)(1)).compute(),
        *(blocks + 0).compute(),
    ]
    assert worker not in pids and len(set(pids)) <= 2
    with cluster.executor() as executor:
        assert len(set(executor.map(task(os.urandom), [8] * 3))) == 3
        assert executor.submit(sorted, [1, -2], key=abs).result() == [1, -2]


def test_a_task_that_passes_its_memory_is_ended_alone_and_its_record_shows_all(local):
    def fit(mebibytes):
        print("holding", mebibytes)
        return mpi_tasks.hold_memory(mebibytes)

    cluster = local.start(cpus_per_task=2, memory="2G")
    client = Client(cluster)
    other = client.submit(mpi.run, waiting("other"), ranks=1)
    pids = until(lambda: started("other", 1))
    assert client.submit(task(fit, memory=["80M", "400M"]), 120).result() == 120
    late = client.submit(task(time.sleep, timeout=0.2), 600)
    assert isinstance(late.exception(), ClusterTimeout)
    assert not are_gone(pids)
    let_go("other")
    other.result()
    first, second = (record for record in cluster.tasks() if record.call == "fit(120)")
    assert (first.state, second.state, second.attempt) == ("cut short", "done", 2)
    assert (first.needs.memory, second.needs.memory) == (80 * MIB, 400 * MIB)
    assert 120 * MIB < second.peak_memory < 200 * MIB
    assert first.log.read_text() == second.log.read_text() == "holding 120\n"


def test_a_cancel_ends_it_with_its_children(local):
    future = Client(local.start()).submit(task(subprocess.run), waiting("child"))
    (path,) = until(lambda: list(Path().glob("child.*")))
    future.cancel()
    until(lambda: are_gone([int(path.read_text())]))


def test_gpus_are_its_own_and_an_ordinary_task_with_the_resource_waits_for_them(local):
    def devices():
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    client = Client(local.start(cpus_per_task=3, gpus=2, env={"CUDA_VISIBLE_DEVICES": "4,5"}))
    assert client.submit(task(devices)).result()[1] == ""
    holder = client.submit(mpi.run, waiting("holder"), ranks=1, gpus=0.5)
    until(lambda: started("holder", 1))
    ordinary = client.submit(os.path.exists, "holder.go", resources={"GPU": 1})
    until(lambda: ordinary.key in next(iter(client.processing().values())))
    let_go("holder")
    assert ordinary.result() and holder.result()
    both = client.submit(task(devices, gpus=2)).result()
    one = client.submit(task(devices, gpus=1)).result()
    assert (both[1], one[1]) == ("4,5", "4") and are_gone([both[0]])


def test_a_call_inside_it_shares_out_only_its_gpus(local):
    def devices(gpus):
        show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
        return sorted(mpi.run(show, ranks=2, gpus=gpus).stdout.split())

    client = Client(local.start(cpus_per_task=2, gpus=2, env={"CUDA_VISIBLE_DEVICES": "4,5"}))
    assert client.submit(task(devices, cores=2, gpus=2), 1).result() == ["4", "5"]
    assert client.submit(task(devices, cores=2, gpus=1), 0.5).result() == ["4", "4"]
    with pytest.raises(InvalidRequest, match="own process, which has 0 GPUs"):
        client.submit(task(devices, cores=2), 1).result()


def test_a_worker_may_pass_its_share_of_the_memory_but_not_the_nodes(local):
    client = Client(local.start(cpus_per_task=4, processes=4, memory="1500M"))
    client.wait_for_workers(4)
    assert client.submit(mpi_tasks.hold_memory, 500).result() == 500
    with pytest.raises(mpicluster.ClusterError, match="ran out of memory"):
        client.submit(mpi_tasks.hold_memory, 1300).result()


def test_reserved_memory_is_taken_from_what_the_workers_may_hold(local):
    client = Client(local.start(cpus_per_task=2, memory="3G"))

    def limit():
        (found,) = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit).values()
        return found

    whole = limit()
    holder = client.submit(mpi.run, waiting("holder"), ranks=1, memory="1500M")
    until(lambda: limit() <= whole - 1500 * MIB)
    let_go("holder")
    wait(holder)
    until(lambda: limit() > 0.9 * whole)


def test_a_file_of_commands_names_what_failed_and_does_only_the_rest_again():
    Path("in.txt").write_text("one\n")
    lines = ["# sweep", "cat in.txt >>copies", "", "echo ran >>twice", "echo ran >>twice"]
    lines += ["echo hello", "cat missing"]
    Path("jobs.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    command = "run", "--commands=jobs.txt", "--cpus-per-task=2", "--task-memory=100M"
    first = cli(*command, status=1)
    assert "jobs.txt, line 7: cat missing failed" in first.stderr
    assert "No such file" in first.stderr and "1 of 5 lines failed: 7" in first.stderr
    assert first.stdout == "hello\n"
    Path("missing").write_text("found\n")
    Path("in.txt").write_text("two\n")
    assert sorted(cli(*command).stdout.split()) == ["found", "hello"]
    assert (Path("copies").read_text(), Path("twice").read_text()) == ("one\ntwo\n", "ran\nran\n")


def test_a_line_runs_again_if_its_output_is_gone_or_a_file_behind_its_variable_has_changed():
    Path("a.txt").write_text("one")
    lines = ["echo 1 >>log; echo >first", "echo 2 >>log; cp jobs second", "echo 3 >>log"]
    lines.append("echo 4 >>log; for name in a; do cat $name.txt; done")
    Path("jobs").write_text("\n".join(lines))
    cli("run", "--commands=jobs", "--cpus-per-task=2")
    for name in ("first", "second", "log"):
        os.unlink(name)
    Path("a.txt").write_text("two")
    assert cli("run", "--commands=jobs", "--cpus-per-task=2").stdout == "two"
    assert sorted(Path("log").read_text().split()) == ["1", "2", "4"]


def test_a_file_that_is_being_run_is_refused_and_a_drain_hides_none_of_its_failures():
    Path("jobs").write_text("exit 3\ntouch started; until [ -e go ]; do sleep .1; done\ntrue")
    command = "run", "--detach", "--commands=jobs", "--cpus-per-task=1"
    cli(*command)
    until(lambda: Path("started").exists() and "line 1: exit 3" in onlooker().logs())
    assert "jobs is still working on jobs" in cli(*command, status=1).stderr
    assert drained(onlooker(), Path("go").touch).cause == "tasks failed"


def test_one_that_passes_a_rung_during_a_drain_fails_the_run_and_is_recorded_once(local):
    @task(memory=["100M", "400M"])
    def grow():
        tasks.wait_for("go", "started")
        block = b"x" * 2**28
        return tasks.wait_for("never"), len(block)

    cluster = local.start()
    _future = Client(cluster).submit(grow)
    until(lambda: Path("started").exists() and cluster.tasks())
    assert drained(cluster, Path("go").touch).cause == "tasks failed"
    assert [attempt.state for attempt in cluster.tasks()] == ["cut short"]


def drained(cluster, release):
    with ThreadPoolExecutor() as threads, Client(cluster) as client:
        closing = threads.submit(cli, "stop", "--drain", cluster.name)
        until(lambda: client.run_on_scheduler(lambda dask_scheduler: not dask_scheduler.running))
        release()
        closing.result()
    return ended(cluster)


@pytest.mark.parametrize(
    ("text", "flag", "words"),
    [
        (b"# nothing\n", "--task-cores=1", "holds no command"),
        ("true".encode("utf-16"), "--task-cores=1", "cannot be read as UTF-8 text"),
        (b"true\n./model \\\n in.nml\n", "--task-cores=1", "line 2: it ends in a backslash"),
        (b"true", "--task-cores=4", "needs 4 cores, which does not fit"),
        (b"true", "--task-memory=lots", "--task-memory: 'lots' is not an amount"),
    ],
)
def test_a_dry_run_refuses_commands_that_could_not_run(text, flag, words):
    Path("jobs.txt").write_bytes(text)
    done = cli("run", "--dry-run", "--commands=jobs.txt", "--cpus-per-task=2", flag, status=None)
    assert done.returncode and words in done.stderr
