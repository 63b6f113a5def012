"""Code that was written for Dask's own clusters."""

import asyncio
import threading
from pathlib import Path

import pytest
from distributed import Client
from support import PATIENCE, ended, python

from mpicluster import ClusterError, ClusterFailed, ClusterTimeout, InvalidRequest
from mpicluster.driver import by_address


async def eventually(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.1)

    await asyncio.wait_for(poll(), PATIENCE)


def test_an_event_loop_goes_on_while_the_job_is_queued_and_to_its_end(slurm):
    parent = slurm.submit_plain("until [ -e go ]; do sleep 0.2; done")
    cluster = slurm.start(after=parent)

    async def main():
        connecting = Client(cluster, asynchronous=True)  # would never return, if it blocked
        assert (cluster.status, cluster.scheduler_info) == ("Q", {"workers": {}})
        Path("go").touch()
        async with cluster as same, connecting as client:
            assert same is cluster and cluster.status == "R"
            assert await client.submit(abs, -1) == 1
        assert cluster.status is None

    asyncio.run(main())
    assert not slurm.has_job(ended(cluster).jobs[0].job)


def test_an_await_that_times_out_leaves_no_thread(local):
    cluster = local.start(job_extra="sleep 600 & wait")

    async def main():
        with pytest.raises(ClusterTimeout):
            await Client(cluster, asynchronous=True, timeout=0.1)
        threads = threading.active_count()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(cluster, 0.5)
        await eventually(lambda: threading.active_count() <= threads)

    asyncio.run(main())


def test_scale_and_the_logs_of_each_worker_can_be_awaited(slurm):
    cluster = slurm.start()

    async def main():
        async with cluster, Client(cluster, asynchronous=True) as client:
            await cluster.scale(jobs=2)
            await client.wait_for_workers(2)
            workers = cluster.scheduler_info["workers"]
            assert [worker["nthreads"] for worker in workers.values()] == [1, 1]
            logs = await cluster.get_logs()
            assert logs.keys() == {"Cluster", "Scheduler", *workers}
            assert all(f"Register worker addr: {name}" in logs["Scheduler"] for name in workers)
            assert all("Start worker at" in logs[name] for name in workers)

    asyncio.run(main())
    assert cluster.get_logs() == {"Cluster": cluster.logs()}


def test_a_failure_reaches_whoever_awaits_it(local):
    async def main():
        with pytest.raises(ClusterFailed, match="could not start"):
            await Client(cluster, asynchronous=True)
        assert cluster.status == "F"
        with pytest.raises(ClusterFailed, match="could not start"):
            async with cluster:
                pass

    cluster = local.start(job_extra="exit 3")
    asyncio.run(main())


@pytest.mark.parametrize("tls", [True, False])
def test_an_address_is_enough_in_a_process_that_has_not_imported_us(local, tls):
    cluster = local.start(tls=tls)
    code = f"""
        import distributed
        with distributed.Client({cluster.scheduler_address!r}) as client:
            print(client.submit(abs, -1).result(), client.dashboard_link)
            print(client._repr_html_().count(f'href="{{client.dashboard_link}}"'))
        """
    assert python(code).stdout.split() == ["1", cluster.dashboard_link, "2"]
    assert by_address.security({"address": "tls://127.0.0.1:1"}) is None


@pytest.mark.usefixtures("no_site")
def test_other_addresses_go_to_the_sites_own_loader():
    Path("dask").mkdir()
    for file, name in (("a", "builtins.repr"), ("b", "mpicluster.driver.by_address.security")):
        Path(f"dask/{file}.yaml").write_text(
            f"distributed: {{client: {{security-loader: {name}}}}}"
        )
    assert by_address.security({"address": "tls://a:1"}) == "{'address': 'tls://a:1'}"
    with pytest.raises(ClusterError, match="Insert it again"):
        Client(f"queued: Priority {by_address.NO_ADDRESS}")


def test_dask_jobqueues_jobs_are_nodes_and_its_other_arguments_get_a_pointer(in_memory):
    cluster = in_memory.cluster(head="job")

    def size():
        (pool,) = cluster.info().pools
        return pool.minimum, pool.maximum

    cluster.scale(jobs=3)
    assert size() == (3, 3)
    cluster.adapt(minimum_jobs=1, maximum_jobs=4)
    for call, words in [
        (lambda: cluster.scale(cores=8), "scale does not take cores: give a number of nodes"),
        (lambda: cluster.scale(2, jobs=3), "n and jobs both count nodes"),
        (lambda: cluster.scale(), "needs a number of nodes"),
        (lambda: cluster.adapt(maximum_memory="1TB"), "give a number of nodes"),
        (lambda: cluster.adapt(0, 2, wait_count=9), "idle="),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            call()
    with pytest.raises(TypeError, match="did you mean maximum"):
        cluster.adapt(maximun=2)
    assert size() == (1, 4)
