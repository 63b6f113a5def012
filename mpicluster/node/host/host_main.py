"""One MPI rank, which is one node: imports Dask once, checks the world, and hands over to
dask-mpi."""

import asyncio
import os
import shutil
from contextlib import suppress
from functools import partial
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Scheduler
from distributed.security import Security
from distributed.system import MEMORY_LIMIT

from ...base import preloads
from ...base.processes import allow_open_files
from ...base.states import Cause, Verdict
from ...base.timeouts import SIGNALLED_SECONDS
from ...batch import mpi_library
from ...batch.runner import RANK_VARIABLES
from ...engine import dask_mpi, dask_worker, fork_server, preloading, setup, tls
from ...errors import ClusterError, Unanswered
from ...net import control, network, node_sizes
from ...store.formats import Endpoint
from ...store.record import Launch
from ..job.job_main import KEPT_VARIABLES
from . import shares, spill, worker_site
from .nannies import Nannies, Node

_LEAST_TO_PRELOAD = 2**29
Nodes = dict[str, network.Interfaces]
#: The sockets and pipes that a rank holds for each.
_FILES_FOR_WORKER = 10


def _forget_launcher() -> None:
    """Drop the launcher's variables, or a task's MPI or a job from here would join our world."""
    kept = os.environ.get(KEPT_VARIABLES, "").split()
    for name in [name for name in os.environ if name.startswith(RANK_VARIABLES)]:
        if name not in kept:
            del os.environ[name]


def _join_world(launch: Launch) -> Any:
    library = mpi_library.start()
    size = library.COMM_WORLD.Get_size()
    if size != launch.nodes:
        found = mpi_library.detect()
        raise ClusterError(
            f"wrong MPI: the world has size {size}, not {launch.nodes}. mpi4py loads "
            f"{found.vendor} {found.version}, which does not match the launcher. Build mpi4py for "
            "the site's MPI, load that MPI in job_extra, or set launcher"
        )
    return library


def _preferred_endpoint(launch: Launch, endpoints: list[Endpoint], nodes: Nodes) -> Endpoint:
    """The head's best address that all our nodes can use."""
    wanted = launch.group.interface
    if wanted and any(endpoint.interface == wanted for endpoint in endpoints):
        endpoints = [endpoint for endpoint in endpoints if endpoint.interface == wanted]
    everywhere = network.common(next(iter(nodes.values())), nodes)
    usable = [
        endpoint
        for endpoint in endpoints
        if endpoint.interface in everywhere or not network.is_fabric(endpoint.interface)
    ]
    if usable:
        endpoints = usable
    if launch.holds_head:
        return next((e for e in endpoints if e.interface in everywhere), endpoints[0])
    for endpoint in endpoints[:-1]:
        with suppress(Unanswered):
            return control.reachable(launch.record, [endpoint])
    try:
        return control.reachable(launch.record, endpoints[-1:], timeout=40)
    except Unanswered as error:
        remedy = 'If the head still runs, a firewall is in the way: try head="job".'
        launch.declare(Verdict(Cause.HEAD_LOST, "found no head, and exited", (str(error),), remedy))
        raise


def _workers_interface(launch: Launch, endpoint: Endpoint, nodes: Nodes) -> str | None:
    """Return the workers' interface. None is their route to the head, which is often slower."""
    if launch.group.interface or launch.record.request.head != "here" or not launch.system.remote:
        return launch.group.interface
    fabrics = filter(network.is_fabric, network.common(next(iter(nodes.values())), nodes))
    return None if network.is_fabric(endpoint.interface) else next(fabrics, None)


def _meet(launch: Launch, library: Any, nodes: Nodes, heads: list[Any]) -> tuple[str, str, str]:
    """Pass on the scheduler's address, and end MPI: its listeners are open to all, and a task
    that starts MPI for itself must not find ours."""
    world, chosen = library.COMM_WORLD, None
    if world.Get_rank() == 0:
        endpoints = heads[0].endpoints if heads else launch.record.head().endpoints
        endpoint = _preferred_endpoint(launch, endpoints, nodes)
        chosen = endpoint, _workers_interface(launch, endpoint, nodes)
    endpoint, interface = world.bcast(chosen)
    library.Finalize()
    _forget_launcher()
    route = network.address_towards(endpoint.host)
    host = network.interfaces()[interface] if interface else route
    return endpoint.address, host, "" if host == route else route


def _require_open_files(workers: int) -> None:
    limit, needed = allow_open_files(), _FILES_FOR_WORKER * workers + 50
    if 0 <= limit < needed:
        raise ClusterError(
            f"{workers} workers need {needed} open files, and {os.uname().nodename} allows {limit} "
            "(ulimit -Hn). Ask for fewer processes"
        )


def _preloads(launch: Launch) -> list[str]:
    """Return the modules to import before the fork. A small worker cannot spare the memory."""
    context, processes = launch.record.context, launch.group.processes
    if context.preload is not None:
        return context.preload
    share = (launch.job.memory or MEMORY_LIMIT) / (processes if isinstance(processes, int) else 1)
    return context.default_preload if share >= _LEAST_TO_PRELOAD else []


def _node(launch: Launch, rank: int, scratch: str, security: Security, meet: Any) -> Node:
    system, job = launch.system, launch.job
    claimed, memory = system.allocation(job)
    claimed = claimed or CPU_COUNT
    memory = memory or MEMORY_LIMIT
    gpus = system.gpus(job) or 0
    cpus = shares.count_cpus(
        claimed, shares.usable_cores(), system.gives_one_thread_per_core(), system.cores
    )
    available = node_sizes.memory_for_workers(memory, launch.holds_head and rank == 0)
    least = node_sizes.memory_for_workers(memory, launch.holds_head)  # so that all nodes agree
    workers = node_sizes.workers(launch.group.processes, cpus.threads, least, gpus > 0)
    if workers > cpus.threads:  # each gets a thread all the same
        cpus = shares.Cpus(workers, workers)
    divided = shares.divide(cpus, available, gpus, workers)
    site = worker_site.of_node(launch, cpus, gpus, divided)
    return Node(
        launch=launch,
        rank=rank,
        cpus=cpus.threads,
        memory=memory,
        shares=divided,
        site=site,
        scratch=scratch,
        security=security,
        meet=meet,
    )


def run(launch: Launch) -> int:
    setup.in_job()
    dask_worker.warm_up()
    security = tls.security(launch.record)
    scratch = spill.make_folder(dask.config.get("temporary-directory", None), launch.job)
    # The head needs Dask's collections to read their graphs, so it shares them with the workers.
    names = _preloads(launch)
    shared = [name for name in names if name in preloads.SAFE and launch.holds_head]
    preloading.load(shared)

    def prepare_fork_server() -> None:
        _forget_launcher()
        preloading.load(name for name in names if name not in shared)

    fork_server.start(prepare_fork_server, partial(shutil.rmtree, scratch, ignore_errors=True))

    library = _join_world(launch)
    rank = library.COMM_WORLD.Get_rank()
    own = network.interfaces()
    gathered = library.COMM_WORLD.gather((os.uname().nodename, own))
    nodes: Nodes = dict(gathered or ())
    if rank == 0:
        network.require(launch.group.interface, nodes)
        if launch.system.remote and len(nodes) < launch.nodes:
            raise ClusterError(
                f"the launcher put {launch.nodes} ranks on {', '.join(nodes)}, not one on each "
                "node. Use an MPI that was built for this batch system, or set launcher"
            )

    heads: list[Any] = []
    meet = partial(_meet, launch, library, nodes, heads)
    Nannies.node = _node(launch, rank, scratch=scratch, security=security, meet=meet)
    _require_open_files(len(Nannies.node.shares))

    def make_head() -> Scheduler:
        from ...head.scheduler import Head

        head = Head(launch)
        heads.append(head)
        return head

    dask_mpi.run(Nannies, make_head if launch.holds_head else None)
    # Only the head's rank comes here. Its loop ends with the head, whatever is left on the node.
    if Nannies.is_signalled:
        asyncio.run(Nannies.table.await_end(SIGNALLED_SECONDS))
    Nannies.table.kill_all()
    return 0 if Nannies.is_signalled else int(heads[0].supervisor.status)
