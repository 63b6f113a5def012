"""Our worker beside its scheduler, where a test can order its transfers."""

import asyncio
import subprocess
import sys

import pytest
from distributed import Client, Scheduler, Worker

from mpicluster.engine import handover
from mpicluster.engine.dask_worker import QuietWorker


class SlowToFetch(QuietWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.began, self.go = asyncio.Event(), asyncio.Event()

    async def gather_dep(self, *args, **kwargs):
        self.began.set()
        await self.go.wait()
        return await super().gather_dep(*args, **kwargs)


async def hand_over_during_a_fetch(event):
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
        expected = {result.key: 1, data.key: -1}
        if event == "released":
            del expected[data.key]
            data.release()
        while old.data or len(new.data) > len(expected):
            await asyncio.sleep(0.01)
        if event == "left":
            await old.close()
            new.rpc.timeout = 0.1
        new.go.set()
        while new.state.in_flight_workers:
            await asyncio.sleep(0.01)
        new.validate_state()
        assert dict(new.data) == expected


@pytest.mark.parametrize("event", ["moved", "left", "released"])
def test_a_handover_outlasts_an_earlier_fetch_of_its_result(event):
    """In a process of its own, as a worker changes the one that it runs in."""
    done = subprocess.run([sys.executable, __file__, event], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


if __name__ == "__main__":
    asyncio.run(hand_over_during_a_fetch(sys.argv[1]))
