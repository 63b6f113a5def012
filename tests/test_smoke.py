"""Each main feature once, on a real `local` cluster. `make test-lowest` relies on these."""

from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import tasks
from support import PATIENCE, cli

import mpicluster
from mpicluster import mpi


def test_a_task_runs_and_the_cluster_closes(local):
    with local.start() as cluster, cluster.get_client() as client:
        assert client.submit(sum, range(10)).result() == 45
    assert cluster.info().cause == "stopped"


def test_an_mpi_function_runs_on_every_rank(local):
    def rank_and_sum():
        from mpi4py.MPI import COMM_WORLD

        return COMM_WORLD.rank, COMM_WORLD.allreduce(COMM_WORLD.rank)

    client = local.start(cpus_per_task=2).get_client()
    assert client.submit(mpi.function(rank_and_sum, ranks=2)).result() == [(0, 1), (1, 1)]


def test_a_checkpointed_result_is_reused(local):
    note = mpicluster.checkpoint(tasks.note, "done")
    client = local.start().get_client()
    for _ in range(2):
        assert client.submit(note, "calls", pure=False).result() == "ran"
    assert Path("calls").read_text() == "ran\n"


def test_the_dashboard_has_its_plots(local):
    cluster = local.start()
    cluster.wait()
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    with browser.open(cluster.dashboard_link, timeout=PATIENCE) as page:
        assert b"Bokeh.embed" in page.read()


def test_the_command_runs_a_script(local):
    Path("script.py").write_text(
        "import distributed\nprint(distributed.Client().submit(abs, -1).result())"
    )
    assert cli("run", "script.py", "--cpus-per-task=1").stdout == "1\n"
