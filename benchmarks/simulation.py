"""A real head that believes in many nodes and tasks. Nothing is submitted, and nothing runs."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from dask.task_spec import Task
from distributed.core import Status
from distributed.scheduler import WorkerState

from mpicluster.head.groups.group_state import GroupState, Rank
from mpicluster.head.scheduler import Head
from mpicluster.jobs import scripts, submission
from mpicluster.manage import creation, workdirs
from mpicluster.store.formats import SizeOrder
from mpicluster.store.record import Launch

WORKERS_PER_NODE = 8


class _Silence:
    def send(self, *messages: object) -> None:
        pass


def _launch(nodes: int) -> Launch:
    keywords = {"nworkers": nodes, "processes": WORKERS_PER_NODE, "max_retries": 1}
    record = creation.create("local", keywords, dry_run=True).record
    assert record.request.head_job
    job = scripts.job_for(record.request, record.request.head_job, 0, 1)
    launch = submission.plan(record, 0, None, 0, job, "local")
    workdirs.occupy(launch, {})
    return launch


def _add_worker(head: Head, address: str, name: str) -> None:
    unused: dict[str, Any] = {"pid": 0, "local_directory": "", "nanny": None, "server_id": name}
    size = {"nthreads": 1, "memory_limit": 2**32}
    worker = WorkerState(
        address=address, name=name, status=Status.running, scheduler=head, **size, **unused
    )
    head.workers[address], head.stream_comms[address] = worker, _Silence()
    head.total_nthreads += 1
    head.running.add(worker)
    head.check_idle_saturated(worker)
    head.supervisor.tasks.add_worker(head, address)


def _add_group(head: Head, own: Launch, number: int, nodes: int) -> None:
    request, supervisor = own.record.request, head.supervisor
    job = scripts.job_for(request, request.pools["default"], 0, nodes)
    group = GroupState(
        submission.plan(own.record, number, "default", 0, job, "local"), 0, up_at=time.monotonic()
    )
    group.began(job.walltime)
    supervisor.group_jobs.groups[number] = supervisor.pools["default"].groups[number] = group
    for rank in range(nodes):
        group.ranks[rank] = Rank(
            _Silence(), f"node{rank}", WORKERS_PER_NODE, 2**35, WORKERS_PER_NODE
        )
        for index in range(WORKERS_PER_NODE):
            _add_worker(
                head, f"tls://n{number}-{rank}:{index + 1}", f"default-{number}-{rank}-{index}"
            )


def _add_tasks(head: Head, tasks: int) -> None:
    keys = [("work", number) for number in range(tasks)]
    for number, key in enumerate(keys):
        head.new_task(key, Task(key, abs, 1), "released").priority = (0, 1, number)
    head.client_desires_keys(keys, "fire-and-forget")
    head.transitions(dict.fromkeys(keys, "waiting"), "simulation")


@asynccontextmanager
async def busy_head(nodes: int, tasks: int, *, groups: int = 1) -> AsyncIterator[Head]:
    """It adapts, which is the dearer way."""
    launch = _launch(nodes)
    head = Head(launch)
    try:
        head.add_plugin(head.supervisor.tasks)
        for number in range(groups):
            _add_group(head, launch, number + 1, nodes // groups)
        head.supervisor.pools["default"].resize(SizeOrder(0, nodes))
        _add_tasks(head, tasks)
        head.supervisor.step(time.monotonic())
        assert head.supervisor.tasks.runnable() == tasks
        assert len(head.supervisor.group_jobs.groups) == groups
        yield head
    finally:
        head.http_server.stop()
        workdirs.remove(launch.record)
        await asyncio.sleep(0)
