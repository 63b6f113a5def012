"""MPI calls with no cluster, which run on this machine."""

import os
import re
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import dask.array
import mpi_tasks
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import driver, python, until

from mpicluster import ClusterError, InvalidRequest, mpi
from mpicluster.hosting import output, warm
from mpicluster.hosting.endings import LauncherEnd, RankEnd, judge


@pytest.fixture(autouse=True)
def short_idle_time(monkeypatch):
    monkeypatch.setattr(warm, "IDLE_SECONDS", 2)


def test_a_program_gets_its_words_folder_variables_and_threads():
    (folder := Path("a folder")).mkdir()
    odd = "it's $HOME\n; `true` \\"
    code = 'printf \'%s|\' "$1" "$ODD" "${PWD##*/}" $OMP_NUM_THREADS; echo warning >&2'
    done = mpi.run(["sh", "-c", code, "", odd], ranks=1, threads=8, cwd=folder, env={"ODD": odd})
    assert (done.returncode, done.stderr) == (0, "warning\n")
    assert done.stdout == f"{odd}|{odd}|a folder|8|"


def test_a_failed_program_shows_its_last_lines_unless_it_is_not_checked():
    argv = ["sh", "-c", "seq 100; printf 'no \\377 input' >&2; exit 3"]
    with pytest.raises(subprocess.CalledProcessError, match="it exited with status 3") as raised:
        mpi.run(argv, ranks=1)
    assert str(raised.value).endswith("\n  99\n  100\n  no \ufffd input")
    assert "\n  50\n" not in str(raised.value)
    assert mpi.run(argv, ranks=1, check=False).returncode == raised.value.returncode == 3


def test_very_large_output_is_cut_and_kept_in_a_file():
    done = mpi.run(["seq", "1000000"], ranks=1)
    path = Path(re.search(r"all of it is in (.*)\]", done.stdout)[1])
    whole = path.read_text()
    path.unlink()
    assert whole == "".join(f"{k}\n" for k in range(1, 1000001))
    assert len(done.stdout) < output.OUTPUT_LIMIT + 300
    assert (done.stdout[:1000], done.stdout[-1000:]) == (whole[:1000], whole[-1000:])


def test_a_timeout_ends_even_ranks_that_ignore_signals():
    *shell, script = mpi_tasks.waiting("deaf")
    with pytest.raises(subprocess.TimeoutExpired) as raised:
        mpi.run([*shell, f"trap '' TERM INT; echo began; {script}"], ranks=2, timeout="3s")
    pids = [int(path.read_text()) for path in Path().glob("deaf.*")]
    assert raised.value.stdout.count("began") >= len(pids)
    until(lambda: mpi_tasks.are_gone(pids))


def test_a_killed_caller_leaves_no_rank():
    call = f"mpi.run({mpi_tasks.waiting('orphan')}, ranks=2)"
    code = f"""
        import os, threading
        from mpicluster import mpi
        os.environ["TMPDIR"] = os.getcwd()
        threading.Thread(target=lambda: {call}).start()
    """
    with driver(code):
        pids = until(lambda: mpi_tasks.started("orphan", 2))
    until(lambda: mpi_tasks.are_gone(pids))


def test_a_world_stays_warm_until_it_is_idle(monkeypatch, capsys):
    monkeypatch.setattr(warm, "IDLE_SECONDS", 600)
    first = mpi.function(mpi_tasks.describe, ranks=2)(offset=10)
    assert [(one["rank"], one["sum"]) for one in first] == [(0, 11), (1, 11)]
    pids = [one["pid"] for one in first]

    large = numpy.arange(2**20)
    doubled = mpi.function(lambda array: array.__imul__(2), ranks=2)(large)
    assert all((array == 2 * large).all() and array.flags.writeable for array in doubled)
    assert mpi.function(print, ranks=2)("from a rank") == [None, None]
    printed = []
    until(lambda: printed.append(capsys.readouterr().out) or "".join(printed).count("a rank") == 2)

    monkeypatch.setattr(warm, "IDLE_SECONDS", 0.1)
    assert mpi.function(os.getpid, ranks=2)() == pids
    until(lambda: mpi_tasks.are_gone(pids))


def test_an_exception_keeps_its_type_traceback_and_rank():
    with pytest.raises(mpi_tasks.Diverged, match="too fast") as raised:
        mpi.function(mpi_tasks.fail, ranks=2)("raise")
    assert (raised.value.step, raised.value.rank) == (7, 1)
    assert "raise Diverged(7" in "".join(traceback.format_tb(raised.tb))


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        (signal.SIGSEGV, ClusterError, r"(?s)it was killed by SIGSEGV.*in fail"),
        ("exit", RuntimeError, "SystemExit: 3"),
        ("hang", TimeoutError, "fail.* timed out after 2 s"),
    ],
)
def test_other_ends_of_a_function_are_named(how, kind, words):
    with pytest.raises(kind, match=words):
        mpi.function(mpi_tasks.fail, ranks=1, timeout=2 if how == "hang" else None)(how, 0)


def test_a_function_that_ends_mpi_does_not_spoil_the_next():
    mpi.function(lambda: sys.modules["mpi4py.MPI"].Finalize(), ranks=1)()
    assert mpi.function(mpi_tasks.describe, ranks=1)()[0]["sum"] == 0


def test_blocks_have_their_ranks_in_c_order():
    array = dask.array.zeros((3, 2), chunks=((2, 1), 1), dtype=int)
    ranks = mpi.map_blocks(mpi_tasks.rank_of, array)
    assert (ranks.chunks, ranks.dtype) == (array.chunks, array.dtype)
    assert ranks.compute().tolist() == [[0, 1], [0, 1], [2, 3]]
    assert mpi.map_blocks(abs, array, dtype="f4").dtype == "f4"
    with pytest.raises(ValueError, match=r"an array of shape \(1,\) for a block of shape"):
        mpi.map_blocks(lambda block: block[0], array).compute()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mpi.run("./model in.nml", ranks=1), "argv: .* is not a list"),
        (lambda: mpi.run(["mpirun", "-n", "2", "./model"], ranks=2), "leave out mpirun"),
        (lambda: mpi.run(["true"], ranks=0), "ranks: 0 is not a whole number of at least 1"),
        (lambda: mpi.run(["true"], ranks=2.5), "ranks: 2.5"),
        (lambda: mpi.run(["true"], ranks=2, nodes=3), "2 ranks cannot run on 3 nodes"),
        (lambda: mpi.run(["true"], ranks=1, timeout="soon"), "timeout: "),
        (lambda: mpi.run(["true"], ranks=1, env={"A B": ""}), "env: 'A B'"),
        (lambda: mpi.function("solve", ranks=1), "is not a function"),
        (lambda: mpi.function(abs, ranks=1, gpus=-1), "gpus: -1"),
        (lambda: mpi.map_blocks(abs, numpy.ones(4)), "is not a Dask array"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InvalidRequest, match=words):
        call()


def test_a_missing_program_or_folder_is_named():
    with pytest.raises(FileNotFoundError, match=r"no such executable in .*\./model"):
        mpi.run(["./model"], ranks=1)
    with pytest.raises(FileNotFoundError, match=r"cwd: .*member-1"):
        mpi.run(["true"], ranks=1, cwd="member-1")


def test_a_status_above_128_is_no_signal():
    assert mpi.run(["sh", "-c", "exit 130"], ranks=2, check=False).returncode == 130


def test_a_colon_reaches_the_program():
    assert mpi.run(["echo", "a", ":", "b"], ranks=2).stdout == "a : b\n" * 2


def test_a_copy_of_the_environment_leaves_each_rank_its_own_variables(monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", "() {  echo loaded\n}")
    env = dict(os.environ, CASE="1", PMI_RANK="7")
    done = mpi.run(["bash", "-c", "echo $(module) $CASE $PMI_RANK"], ranks=2, env=env)
    assert sorted(done.stdout.splitlines()) == ["loaded 1 0", "loaded 1 1"]


def test_a_child_in_the_background_keeps_no_task_waiting_and_goes_with_a_failure():
    line = "sleep 600 & echo $!; exit {}"
    left, ended = (mpi.run(["sh", "-c", line.format(n)], ranks=1, check=False) for n in (0, 1))
    os.kill(int(left.stdout), signal.SIGKILL)
    assert mpi_tasks.are_gone([int(ended.stdout)])


def test_streams_are_files_in_its_folder():
    (folder := Path("member")).mkdir()
    (folder / "in").write_text("input\n")
    streams = {"stdin": "in", "stdout": "out", "stderr": "out"}
    done = mpi.run(["sh", "-c", "cat; echo error >&2"], ranks=2, cwd=folder, **streams)
    assert (done.stdout, done.stderr) == (None, None)
    assert sorted((folder / "out").read_text().split()) == ["error", "error", "input"]


def test_output_that_cannot_be_stored_in_the_users_file_fails_the_task():
    with pytest.raises(OSError, match="No space left"):
        mpi.run(["echo", "result"], ranks=1, stdout="/dev/full")


def test_a_message_that_was_left_unreceived_never_reaches_the_next_call():
    def exchange(text, is_received):
        world = mpi_tasks.world()
        if world.rank == 0:
            world.send(text, 1)
        elif is_received:
            return world.recv(source=0)

    both = mpi.function(exchange, ranks=2)
    both("old", is_received=False)
    assert both("new", is_received=True) == [None, "new"]


def test_an_error_of_mpi_arrives_without_starting_mpi_here():
    code = """
        import sys
        from mpicluster import ClusterError, mpi
        def send():
            from mpi4py.MPI import COMM_WORLD
            COMM_WORLD.send(1, 99)
        try:
            mpi.function(send, ranks=1)()
        except ClusterError as error:
            print(str(error)[:27], "mpi4py.MPI" in sys.modules)
    """
    assert python(code).stdout == "MPI.Exception: Invalid rank False\n"


def test_a_pool_of_further_ranks_is_refused():
    def pooled():
        from mpi4py.futures import MPIPoolExecutor

        with MPIPoolExecutor(2) as pool:
            return pool.submit(abs, -1).result()

    with pytest.raises(InvalidRequest, match="Use MPICommExecutor"):
        mpi.function(pooled, ranks=2)()


ends = st.builds(
    RankEnd,
    status=st.sampled_from([0, 0, 0, 1, -11, -15]),
    stopped_by=st.sampled_from([None, None, None, "order", "signal", "memory", "loss"]),
    is_in_mpi=st.booleans(),
    has_aborted=st.booleans(),
    abort_code=st.none() | st.sampled_from([0, 5, 256]),
)


@given(st.lists(ends, max_size=3), st.none() | st.sampled_from([0, 1, -9]))
def test_a_task_succeeds_only_if_every_rank_has_ended_well(ends, status):
    ending = judge(ends, 3, None if status is None else LauncherEnd(status, ""))
    is_success = len(ends) == 3 and all(end.is_good for end in ends) and not status
    assert (ending.status == 0) == is_success == (ending.words == "")


def test_a_crash_is_named_before_the_failures_that_it_causes():
    ending = judge([RankEnd(0, 15), RankEnd(1, -signal.SIGSEGV)], 2, None)
    assert ending[:2] == (-signal.SIGSEGV, "rank 1 was killed by SIGSEGV (Segmentation fault)")
