"""Our worker, in this process, where a test can order its transfers."""

import asyncio

import pytest
from distributed import Client, Scheduler, Worker

from mpicluster.engine import setup
from mpicluster.engine.worker import QuietWorker
from mpicluster.head import handover


class SlowToFetch(QuietWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.began, self.go = asyncio.Event(), asyncio.Event()

    async def gather_dep(self, *args, **kwargs):
        self.began.set()
        await self.go.wait()
        return await super().gather_dep(*args, **kwargs)


@pytest.mark.parametrize("has_left", [False, True])
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_handover_outlasts_an_earlier_fetch_of_its_result(monkeypatch, has_left, is_kept):
    monkeypatch.setattr(setup, "in_job", lambda: None)
    monkeypatch.setenv("MPICLUSTER_WORKER", "")
    monkeypatch.setattr("dask.config.paths", [])

    async def main():
        async with (
            Scheduler(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0") as head,
            Worker(head.address) as old,
            SlowToFetch(head.address, validate=True) as new,
            Client(head.address, asynchronous=True) as client,
        ):
            data = await client.scatter(-1, workers=[old.address])
            result = client.submit(abs, data, workers=[new.address])
            await new.began.wait()
            leaving, staying = [head.workers[old.address]], [head.workers[new.address]]
            assert await handover.move_results(head, leaving, lambda: staying)
            assert await result == 1
            expected = {result.key: 1} | ({data.key: -1} if is_kept else {})
            if not is_kept:
                data.release()
            while old.data or len(new.data) > len(expected):
                await asyncio.sleep(0.01)
            if has_left:
                await old.close()
                new.rpc.timeout = 0.1
            new.go.set()
            while new.state.in_flight_workers:
                await asyncio.sleep(0.01)
            assert dict(new.data) == expected
            new.validate_state()

    asyncio.run(asyncio.wait_for(main(), 60))
