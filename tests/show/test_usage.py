"""What a cluster used, against what its tasks are known to have used."""

import subprocess
import sys

import pytest
import tasks
from distributed import Client
from support import cli, until

from mpicluster.base.units import GIB, MIB, format_memory
from mpicluster.jobs import advice
from mpicluster.show import display

#: A program, as in an ensemble: 2 s of CPU time and 500M, which it holds until it is told.
MODEL = """
import time, tasks
block = b"x" * (500 * 2**20)
while time.process_time() < 2:
    pass
tasks.wait_for("measured")
"""


@pytest.mark.parametrize("system", ["slurm"], indirect=True)
def test_usage_counts_the_programs_that_tasks_run_and_is_shown_after_the_end(system):
    cluster = system.start(memory="2G")
    client = Client(cluster)
    before = until(lambda: (usage := cluster.info().usage) and usage.peak_memory and usage)
    model = client.submit(subprocess.check_call, [sys.executable, "-c", MODEL])
    until(lambda: cluster.info().usage.peak_memory > before.peak_memory + 490 * MIB, 60)
    assert "So far: node-hours" in cluster._repr_html_()
    open("measured", "w").close()
    model.result()
    cluster.close()

    info = cluster.info()
    usage = info.usage
    assert usage.peak_memory < before.peak_memory + 650 * MIB
    assert usage.memory_per_node == 2 * GIB
    assert 2 <= usage.cpu_seconds - before.cpu_seconds < 10
    assert usage.node_hours == pytest.approx(info.time_used / 3600)
    assert usage.cpu_use == pytest.approx(min(1, usage.cpu_seconds / info.time_used))

    status, card = cli("status").stdout, cluster._repr_html_()
    assert f"peak memory: {format_memory(usage.peak_memory)} of 2G" in status
    assert f"CPU use:     {usage.cpu_use:.0%}" in status
    assert "node-hours:" in status
    assert f"<b>{format_memory(usage.peak_memory)}</b>" in card


def test_a_worker_that_the_gil_holds_back_gets_that_advice(slurm, monkeypatch, capfd):
    monkeypatch.setattr(advice, "LEAST_SECONDS", 0)
    cluster = slurm.start(cpus_per_task=8, memory="16G", processes=1)
    client = Client(cluster)

    def look_busy(dask_worker):
        """A loaded machine may not have a whole core for it."""
        recent = dask_worker.monitor.recent
        dask_worker.monitor.recent = lambda: recent() | {"cpu": 100}

    client.run(look_busy)
    client.submit(abs, -1).result()
    waiting = client.map(lambda _: tasks.wait_for("go"), range(8))
    # The two lines rest on separate measurements, which arrive in either order.
    until(lambda: "processes=8" in "".join(cluster.info().advice))
    until(lambda: 'memory="1G" would do' in "".join(cluster.info().advice))
    until(lambda: "GIL" in display.details(cluster.info()) and "GIL" in cluster._repr_html_())
    client.cancel(waiting)
    cluster.close()
    assert "would do" in capfd.readouterr().err
