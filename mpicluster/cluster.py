"""MPICluster: a handle on a cluster's folder. Dropping it only starts `grace`."""

import builtins
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import __version__, batch
from .base import files, notebook, records
from .base.notices import logger
from .base.states import Verdict
from .base.units import count, parse_timeout
from .driver import awaiting, closing, dask_conventions, waiting, watcher
from .engine import client_timeouts, clients
from .errors import ClusterError, ClusterNotFound, InvalidRequest
from .jobs import outcome, snapshot, task_records, tracker
from .jobs.snapshot import Attempt, Info
from .jobs.task_records import TaskRecord
from .manage import run_end, selection, sizing, workflow
from .manage.stopping import Stop, caller
from .net import control, keys, needs
from .net.messages import AwaitFlush
from .request import options
from .show import display
from .store.formats import ClusterFile, Order, ScriptOrder
from .store.record import SCHEDULER_FILE, SCRIPT, Record

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from dask.typing import Key
    from distributed import Client, Future
    from distributed.security import Security
    from typing_extensions import Unpack


class MPICluster:
    """A Dask cluster that runs as MPI batch jobs.

    Make one with `slurm`, `gridengine`, `pbs`, `lsf`, `flux`, `local`, `allocation` or `from_spec`,
    or get one back with `load`. The class itself is not called.

    The object is only a handle, and the cluster outlives it. It ends by `close`, at the end of a
    `with` block, or `grace` after its last driver and task have gone. `await cluster` returns once
    it runs. On a loop that has awaited it or has an asynchronous client, `scale`, `adapt`,
    `get_logs`, `wait_for_workers` and `close` return something to await.

    Example:
        >>> with MPICluster.slurm("ab1234", "compute", nworkers=2) as cluster:
        ...     client = Client(cluster)  # waits for the queue
        ...     print(client.submit(sum, range(10)).result())
        45
    """

    _record: Record
    _tracker: tracker.Tracker
    _watcher: watcher.Watcher | None
    _loops: awaiting.Loops
    _address: str | None
    _is_closed: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        ways = ", ".join(
            f"MPICluster.{name}()" for name in (*batch.names(), batch.ALLOCATION, "load")
        )
        raise InvalidRequest(f"MPICluster is not called directly; use one of {ways}.")

    @classmethod
    def _on(cls, record: Record, *, is_driver: bool) -> "MPICluster":
        self = cls.__new__(cls)
        self._record = record
        self._tracker = tracker.Tracker(record)
        self._address = None
        self._is_closed = False
        self._watcher = None
        self._loops = awaiting.Loops()
        client_timeouts.install()
        if is_driver and not record.launches()[0].verdict():
            self._watcher = watcher.Watcher(self, self._tracker)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in a task can scale or stop the cluster, but does not keep it alive."""
        return _onlooker, (self._record.workdir, records.plain(self._record.stored))

    @classmethod
    def _create(cls, system: str, keywords: dict[str, Any], **how: Any) -> "MPICluster":
        from .manage.creation import create

        given = keywords.get("after")
        items = list(given) if isinstance(given, list | tuple | set) else [given]
        parents = [item._record for item in items if isinstance(item, MPICluster)]
        if parents:
            keywords = keywords | {"after": [i for i in items if not isinstance(i, MPICluster)]}
        created = create(system, keywords, parents=parents, **how)
        return cls._on(created.record, is_driver=created.submitted)

    @classmethod
    @options.spelled_out(options.SlurmKeywords)
    def slurm(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.SlurmKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to Slurm, and return it at once.

        Args:
            account: The account that pays. None is the site's default.
            queue: The partition or QOS. None is the site's default.
            slurm_extra: More directives, such as "--qos=long". One that names an option of
                ours replaces it.

        Raises:
            InvalidRequest: A keyword or value is wrong.
            SubmissionRefused: Slurm did not take the job, or would never run it.

        Example:
            >>> cluster = MPICluster.slurm("ab1234", "compute", nworkers=2, walltime="2h")
        """
        return cls._create("slurm", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.GridEngineKeywords)
    def gridengine(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.GridEngineKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to Grid Engine, and return it at once.

        Args:
            account: The project or account that pays. None is the site's default.
            queue: The queue. None is the site's default.
            gridengine_extra: More directives, such as "-pe mpi". One that names an option of
                ours replaces it.

        Raises:
            InvalidRequest: A keyword or value is wrong.
            SubmissionRefused: Grid Engine did not take the job, or would never run it.

        Example:
            >>> cluster = MPICluster.gridengine("ab1234", "all.q", nworkers=2, walltime="2h")
        """
        return cls._create("gridengine", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.PbsKeywords)
    def pbs(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.PbsKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to PBS, and return it at once.

        Args:
            account: The account or project that pays. None is the site's default.
            queue: The queue. None is the site's default.
            pbs_extra: More directives, such as "-l filesystems=home". One that names an option of
                ours replaces it.

        Raises:
            InvalidRequest: A keyword or value is wrong.
            SubmissionRefused: PBS did not take the job, or would never run it.

        Example:
            >>> cluster = MPICluster.pbs("ab1234", "workq", nworkers=2, walltime="2h")
        """
        return cls._create("pbs", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.LsfKeywords)
    def lsf(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.LsfKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to LSF, and return it at once.

        Args:
            account: The project that pays. None is the site's default.
            queue: The queue. None is the site's default.
            lsf_extra: More directives, such as "-G physics". One that names an option of
                ours replaces it.

        Raises:
            InvalidRequest: A keyword or value is wrong.
            SubmissionRefused: LSF did not take the job, or would never run it.

        Example:
            >>> cluster = MPICluster.lsf("ab1234", "normal", nworkers=2, walltime="2h")
        """
        return cls._create("lsf", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.FluxKeywords)
    def flux(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.FluxKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to Flux, and return it at once.

        Args:
            account: The bank that pays. None is the site's default.
            queue: The queue. None is the site's default.
            flux_extra: More directives, such as "--requires=amd". One that names an option of
                ours replaces it.

        Raises:
            InvalidRequest: A keyword or value is wrong.
            SubmissionRefused: Flux did not take the job, or would never run it.

        Example:
            >>> cluster = MPICluster.flux("ab1234", "batch", nworkers=2, walltime="2h")
        """
        return cls._create("flux", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.Keywords)
    def local(cls, **keywords: "Unpack[options.Keywords]") -> "MPICluster":
        """Start a cluster on this machine, as the same job under `mpiexec`, and return it at once.

        Raises:
            InvalidRequest: A keyword or value is wrong.

        Example:
            >>> cluster = MPICluster.local(nworkers=2, cpus_per_task=1)
        """
        return cls._create(batch.LOCAL, {**keywords})

    @classmethod
    @options.spelled_out(options.Keywords, nworkers=None, walltime=None)
    def allocation(cls, **keywords: "Unpack[options.Keywords]") -> "MPICluster":
        """Start a cluster in the batch job that this process is already in, and return it.

        By default it takes all the job's nodes, for as long as the job lasts. Nothing is submitted,
        and `close` leaves that job as it was.

        Raises:
            InvalidRequest: This process is in no job, or a keyword would need a new job, as lists,
                `pools` and `after` do.
            SubmissionRefused: The job has less than was asked for.

        Example:
            >>> client = Client(MPICluster.allocation(processes=4))
        """
        return cls._create(batch.ALLOCATION, {**keywords})

    @classmethod
    def from_spec(cls, path: str | os.PathLike[str], **overrides: Any) -> "MPICluster":
        """Submit the cluster that a YAML or JSON file asks for, and return it at once.

        Args:
            path: The file. It holds `system`, by default "local", and that constructor's keywords.
            **overrides: Keywords that replace the file's.

        Raises:
            InvalidRequest: The file cannot be read, or has a mistake, whose line is named.
            SubmissionRefused: The batch system did not take the job, or would never run it.

        Example:
            >>> cluster = MPICluster.from_spec("my.yaml", nworkers=4)
        """
        return cls._from_spec(path, overrides)

    @classmethod
    def _from_spec(
        cls, path: selection.Target, overrides: dict[str, Any], **how: Any
    ) -> "MPICluster":
        from .request.spec import read

        spec = read(path)
        with spec.citing(overrides):
            keywords = spec.keywords | overrides
            system = keywords.pop("system", None) or spec.system or batch.LOCAL
            return cls._create(str(system).lower(), keywords, spec=spec, **how)

    @classmethod
    def load(cls, target: str | os.PathLike[str] | None = None) -> "MPICluster":
        """Return a cluster that was started earlier, as before a kernel restart.

        One that has failed still loads, so that you can ask it why.

        Args:
            target: Its name, workdir or spec, or the id of any of its jobs. By default the newest
                live cluster that was started from this folder, else the only live one.

        Raises:
            ClusterNotFound: There is none, it was closed, or several could be meant.

        Example:
            >>> client = Client(MPICluster.load("era5"))
        """
        cluster = cls._on(selection.find(target, settle=True), is_driver=True)
        if cluster._watcher and (kept := cluster._record.head().kept_futures):
            logger.info(
                f"{cluster.name} keeps {count(kept, 'future')} of a client that was lost: "
                "cluster.recover(client) gives them by key."
            )
        return cluster

    @classmethod
    def list(cls, all: bool = False) -> "builtins.list[MPICluster]":
        """Return your clusters that have a job. These handles do not keep them alive.

        Args:
            all: Include those that have ended.

        Example:
            >>> [cluster.name for cluster in MPICluster.list()]
            ['era5']
        """
        listed = tracker.listed(ended_too=all)
        return _Clusters(cls._on(seen.record, is_driver=False) for seen in listed)

    @classmethod
    def current(cls) -> "MPICluster":
        """Return the cluster that this task, or this script under `mpicluster run`, runs in.

        Raises:
            ClusterNotFound: This process runs in no cluster.

        Example:
            >>> MPICluster.current().scale(4)
        """
        return cls._on(workflow.current(), is_driver=False)

    # What it is

    @property
    def name(self) -> str:
        """The name that it was given, which need not be unique."""
        return self._record.request.name

    @property
    def workdir(self) -> Path:
        """The absolute path of the folder that holds its records and logs."""
        return self._record.workdir

    @property
    def job_script(self) -> str:
        """The text of the head's job script. With `submit=False`, it is only rendered."""
        return str(self._record.stored.job_script)

    @property
    def script_path(self) -> Path:
        """The absolute path of the file that holds `job_script`."""
        return self.workdir / SCRIPT

    @property
    def scheduler_file(self) -> Path:
        """The absolute path of Dask's scheduler file, which exists while the head runs."""
        return self.workdir / SCHEDULER_FILE

    @property
    def submit_time(self) -> datetime | None:
        """When it was submitted, or None if it was not."""
        return snapshot.submit_time(self._record) if self._record.launches() else None

    @property
    def job_id(self) -> str | None:
        """The id of the head's job, or None once the cluster is closed."""
        return None if self._is_closed else self._snapshot(ask=False).job_id

    # How it is

    def _snapshot(self, *, ask: bool) -> Info:
        observation = self._tracker.look(ask=ask)
        info = snapshot.take(observation)
        if self._watcher and observation.head.ends_for_grace and info.ends_in is not None:
            # The head has yet to notice that it has a driver again.
            return replace(info, ends_in=info.time_left, ends_because="walltime")
        return info

    def info(self) -> Info:
        """Return a frozen `Info`: its state and the reason for it, its jobs, workers and tasks.

        Example:
            >>> info = cluster.info()
            >>> print(info.state, info.reason)
            queued Priority
        """
        on_loop = self._loops.is_here()
        if on_loop and not self._watcher:
            self._loops.look_aside(self._tracker.look)
        return self._snapshot(ask=not on_loop)

    @property
    def status(self) -> str | None:
        """Its state in a letter: "Q" queued or starting, "R" running, "F" failed; else None.

        None means that it was closed or has finished. `info` tells more.
        """
        if self._is_closed:
            return None
        client, _ = clients.asking()
        if client:  # at each heartbeat, and only to compare it with Dask's "closed"
            return "R"
        return self.info().status

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """An `Attempt` for each job of workers, the first and the current included."""
        return self.info().attempts

    def tasks(self) -> "builtins.list[TaskRecord]":
        """Return a record for each attempt of each task, while it runs and after its end.

        Every task that was submitted as a call has one, and so has any other that failed. The
        fields are `key`, `call`, `state`, `attempt`, `job`, `node`, `start`, `seconds`,
        `cpu_seconds`, `peak_memory`, `needs`, `error` and `log`.

        Example:
            >>> table = pandas.DataFrame(cluster.tasks())
            >>> table[table.state == "failed"][["call", "error"]]
        """
        return task_records.read(self._tracker.look()).records

    def logs(self) -> str:
        """Return what its jobs have written so far, with the prints of tasks, also after its end.

        Example:
            >>> print(cluster.logs())
        """
        launches = sorted(self._record.launches(), key=lambda job: (job.plan.head, job.number))
        texts = [files.read_text(launch.log) or "" for launch in launches]
        if len(launches) > 1:
            texts = [f"==> {job} <==\n{text}" for job, text in zip(launches, texts, strict=True)]
        return "\n".join(texts).encode(errors="replace").decode()

    def get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: bool | Iterable[str] = True
    ) -> Any:
        """Return a mapping of logs, as Dask's clusters do. Dask's own last only while it runs.

        Args:
            cluster: Include `logs()`, under "Cluster".
            scheduler: Include Dask's log of the scheduler, under "Scheduler".
            workers: Include Dask's log of each worker, or of those with these addresses.

        Raises:
            ClusterError: The scheduler did not answer.

        Example:
            >>> print(cluster.get_logs(workers=False)["Scheduler"])
        """

        def fetch() -> dict[str, str]:
            of_jobs = self.logs() if cluster else None
            return dask_conventions.logs(
                self._tracker.look(), of_jobs, scheduler=scheduler, workers=workers
            )

        return awaiting.in_thread(fetch) if self._loops.is_here() else fetch()

    @property
    def scheduler_info(self) -> dict[str, Any]:
        """The scheduler's own account of itself and its "workers", as on Dask's clusters.

        It has no workers unless the cluster runs.

        Raises:
            ClusterError: The scheduler did not answer.
        """
        return dask_conventions.scheduler_info(self._tracker.look(ask=False))

    def __repr__(self) -> str:
        if self._is_closed:
            return display.NO_CLUSTER
        try:
            return display.one_line(self._snapshot(ask=False))
        except Exception as error:
            return f"Failed: its state cannot be read: {error}"

    def _repr_html_(self) -> str:
        from .show.cards import card

        return card(self._record, lambda: self._snapshot(ask=False))

    def _ipython_display_(self) -> None:
        """Raises NotImplementedError, to have the plain card shown."""
        if not (notebook.shell() and find_spec("ipywidgets")):
            raise NotImplementedError
        from .show import live_card

        live_card.show(self, spare=MPICluster._on(self._record, is_driver=False))

    # Connecting

    def _wait(self, goal: waiting.Goal, timeout: object) -> tracker.Observation:
        seconds = parse_timeout(timeout)
        if self._watcher is None:
            return waiting.wait(self._tracker, goal, seconds, on_look=lambda _: None)
        with self._watcher.paused():
            return waiting.wait(self._tracker, goal, seconds, on_look=self._watcher.relay)

    def wait(self, timeout: Any = None) -> None:
        """Wait until all the workers that are wanted have joined, and show why they have not.

        Args:
            timeout: Seconds, or a time such as "10m". By default as long as the queue takes.

        Raises:
            ClusterFailed: They will not join. The message has the cause.
            ClusterNotFound: The cluster was closed.
            ClusterTimeout: The time ran out. The cluster goes on.

        Example:
            >>> cluster.scale(4)
            >>> cluster.wait("30m")
        """
        self._wait(waiting.all_joined, timeout)

    def wait_for_workers(self, n_workers: int, timeout: Any = None) -> Any:
        """Wait until so many workers have joined.

        Args:
            n_workers: Dask workers, not nodes.
            timeout: Seconds, or a time such as "10m". By default as long as the queue takes.

        Raises:
            ClusterFailed: They will not join. The message has the cause.
            ClusterNotFound: The cluster was closed.
            ClusterTimeout: The time ran out. The cluster goes on.

        Example:
            >>> cluster.wait_for_workers(8)
        """
        wait = partial(self._wait, timeout=timeout)
        goal = waiting.has_workers(n_workers)
        client, is_asynchronous = clients.asking()
        if is_asynchronous or (self._loops.is_here() and not client):
            return awaiting.wait_in_thread(wait, goal)
        wait(goal)
        return None

    def _find_address(self, goal: waiting.Goal, timeout: object) -> None:
        from .driver import by_address

        endpoints = self._wait(goal, timeout).head.endpoints
        if not endpoints:  # the wait was given up
            return
        if self._address is None:
            self._address = control.reachable(self._record, endpoints, timeout=30).address
        by_address.register()

    def __await__(self) -> Generator[Any, None, "MPICluster"]:
        """Wait until the cluster runs, as `Client(cluster)` does, and leave the loop free."""

        def find(timeout: float | None) -> Any:
            wait = partial(self._find_address, timeout=timeout)
            return awaiting.wait_in_thread(wait, waiting.is_running)

        async def until_running(client: Any) -> "MPICluster":
            if client is None:
                self._loops.note()
                await find(None)
            else:
                await self._loops.connect(client, find)
            return self

        client, _ = clients.asking()
        return until_running(client).__await__()

    @property
    def scheduler_address(self) -> str:
        """The address that `Client` connects to. Reading it waits until the cluster runs.

        Raises:
            ClusterFailed: The job cannot run. The message has the cause.
            ClusterNotFound: The cluster was closed.
        """
        client, is_asynchronous = clients.asking()
        if is_asynchronous and client.status == "newly-created":  # it awaits us, and asks again
            self._loops.timeouts[client] = client_timeouts.given()
            return self._address or ""
        if client and client in self._loops.errors:
            raise self._loops.errors.pop(client)
        must_not_block = is_asynchronous or self._loops.is_here()
        if self._address is None or not must_not_block:
            try:
                self._find_address(waiting.is_running, client_timeouts.given())
            except AttributeError as error:  # Client would take it for "this is no cluster"
                raise ClusterError(f"The scheduler's address cannot be found: {error}") from error
        return str(self._address)

    @property
    def security(self) -> "Security":
        """The cluster's TLS keys, as the `distributed.Security` that `Client` reads."""
        from distributed.security import Security

        from .engine import setup

        setup.in_driver()
        return Security(**keys.security_settings(self._record))

    @property
    def dashboard_link(self) -> str | None:
        """A link to Dask's dashboard on this host, with a token. None unless it runs.

        In a notebook, which may be saved with it, the link opens only from your own account.
        """
        from .dashboard import link

        return None if self._is_closed else link(self._record)

    def get_client(self, **keywords: Any) -> "Client":
        """Wait until the cluster runs, and return a `distributed.Client` of it.

        Args:
            **keywords: Those of `Client`. A `timeout` also bounds the wait in the queue.

        Raises:
            ClusterFailed: The job cannot run. The message has the cause.
            ClusterNotFound: The cluster was closed.
            ClusterTimeout: The time ran out. The cluster goes on.

        Example:
            >>> cluster.get_client().submit(sum, range(10)).result()
            45
        """
        from distributed import Client

        return Client(self, **keywords)

    def recover(self, client: "Client") -> "dict[Key, Future[Any]]":
        """Return the futures of clients that were lost without closing, by their keys.

        The head keeps those for `grace`, and goes on computing them. From now on they are
        `client`'s, so any that you drop is released.

        Args:
            client: An open client of this cluster.

        Raises:
            InvalidRequest: `client` is not connected to this cluster.

        Example:
            >>> cluster = MPICluster.load()  # after the kernel has died
            >>> client = Client(cluster)
            >>> results = client.gather(cluster.recover(client))
        """
        from .engine import client_patches

        if client not in clients.of(self._record):
            raise InvalidRequest(f"recover needs an open client of {self.name}: Client(cluster).")
        futures: dict[Key, Future[Any]] = client_patches.recover(client)
        return futures

    def executor(self) -> "Executor":
        """Wait until the cluster runs, and return a `concurrent.futures.Executor` of it.

        It runs every call, whereas Dask's own merges equal ones. Shutting it down does not end the
        cluster.

        Raises:
            ClusterFailed: The job cannot run. The message has the cause.

        Example:
            >>> with cluster.executor() as executor:
            ...     draws = list(executor.map(simulate, [config] * 100))
        """
        from .driver.executor import ClusterExecutor

        return ClusterExecutor(self.get_client(set_as_default=False))

    # Size

    def _order(self, name: str, order: Order) -> Any:
        try:
            self._record.store_order(name, order)
        except OSError as error:
            raise ClusterError(f"Cannot write to {self.workdir}: {error}") from error
        deliver = partial(control.deliver, self._record, name, order)
        if self._loops.is_here():
            return awaiting.in_thread(deliver)
        deliver()
        return None

    def _require_live(self) -> None:
        observation = self._tracker.look(ask=not self._loops.is_here())
        if not observation.is_live:
            reason = snapshot.take(observation).reason
            raise ClusterNotFound(f"{selection.CLOSED} ({reason or 'it was never submitted'})")

    def scale(
        self,
        n: int | None = None,
        *,
        jobs: int | None = None,
        pool: str | None = None,
        **other: Any,
    ) -> Any:
        """Ask for a number of nodes, and return at once. This ends adapting.

        The job that holds a shared head always stays.

        Args:
            n: The number of nodes, in all.
            jobs: dask-jobqueue's name for `n`.
            pool: The pool to scale, if the cluster has several.
            **other: dask-jobqueue's other arguments, which are refused with advice.

        Raises:
            InvalidRequest: The number or the pool is wrong.
            ClusterNotFound: The cluster has ended.

        Example:
            >>> cluster.scale(4)
            >>> cluster.wait()
        """
        dask_conventions.refuse(self.scale, other)
        n = dask_conventions.nodes(("n", n), ("jobs", jobs))
        if n is None:
            raise InvalidRequest("scale needs a number of nodes.")
        return self.adapt(n, n, pool=pool)

    def adapt(
        self,
        minimum: int = 0,
        maximum: int | None = None,
        *,
        minimum_jobs: int | None = None,
        maximum_jobs: int | None = None,
        pool: str | None = None,
        idle: str | timedelta | None = None,
        **other: Any,
    ) -> Any:
        """Let the number of nodes follow the work, with or without a driver. Returns at once.

        Args:
            minimum: The fewest nodes. The job that holds a shared head always stays.
            maximum: The most nodes. It must be given.
            minimum_jobs: dask-jobqueue's name for `minimum`.
            maximum_jobs: dask-jobqueue's name for `maximum`.
            pool: The pool to adapt, if the cluster has several.
            idle: How long idle nodes are kept, such as "10m". By default 5 s.
            **other: dask-jobqueue's other arguments, which are refused with advice.

        Raises:
            InvalidRequest: A number, the time or the pool is wrong.
            ClusterNotFound: The cluster has ended.

        Example:
            >>> cluster.adapt(minimum=1, maximum=8, idle="10m")
        """
        dask_conventions.refuse(self.adapt, other)
        minimum = dask_conventions.nodes(("minimum", minimum), ("minimum_jobs", minimum_jobs))
        maximum = dask_conventions.nodes(("maximum", maximum), ("maximum_jobs", maximum_jobs))
        request = self._record.request
        pool = sizing.pool_meant(request, pool)
        order = sizing.size_order(request, pool, minimum=minimum, maximum=maximum, idle=idle)
        self._require_live()
        return self._order(f"size-{pool}", order)

    @contextmanager
    def pool(self, name: str) -> Iterator[None]:
        """Return a context in which whatever is submitted or computed runs only in one pool.

        Args:
            name: A key of the keyword `pools`.

        Raises:
            InvalidRequest: There is no such pool.
            ClusterError: Another version of mpicluster started the cluster.

        Example:
            >>> with cluster.pool("post"):
            ...     total = client.submit(sum, members)
        """
        import dask

        sizing.check_pool(self._record.request, name)
        head = self._record.head()
        if head.beat and head.version != __version__:
            raise ClusterError("This cluster is of another version, which names pools differently.")
        with dask.annotate(**{needs.POOL: name}):
            yield

    # Ending

    def close(self, dependents: bool = False, *, drain: bool = False) -> Any:
        """End the cluster, and return once its jobs are gone. It may be called twice.

        This process's clients of it are closed too.

        Args:
            dependents: First cancel your jobs that wait for it, which would otherwise start.
            drain: Let the running tasks finish first.

        Raises:
            StopFailed: A job could not be cancelled, or the dependents could not be listed.

        Example:
            >>> cluster.close(drain=True)
        """
        # As in a `finally`. Before it has run, no work can have failed.
        failure = outcome.of_error(sys.exc_info()[1], "its driver") if self._address else None
        close = partial(self._close, dependents, drain=drain, as_told=failure)
        if self._loops.is_here():  # Client.shutdown() too
            return awaiting.in_thread(close)
        close()
        return awaiting.Done()

    def _close(
        self,
        dependents: bool,
        by: str = "close()",
        drain: bool = False,
        as_told: Verdict | None = None,
        inside: bool = False,
    ) -> None:
        """`as_told` is how the driver's own work went, if it knows."""
        if self._is_closed or not self._record.launches():
            return
        if self._watcher:
            self._watcher.report_end()
            self._watcher.keep_quiet()
        observation = self._tracker.look().settle()
        act = Stop(caller(by), drain=drain, inside=inside)
        # If this raises, the watcher goes on trying.
        closing.close(act, observation, dependents=dependents, as_told=as_told)
        self._is_closed = True
        if self._watcher:
            self._watcher.relay(self._tracker.look(ask=False))  # the head's last words
            self._watcher.stop()
        for line in self._snapshot(ask=False).advice:
            logger.info(line)

    def close_when_done(self) -> None:
        """Have the cluster end after its last task, and return at once. This process may then exit.

        Its unfinished futures are handed to the head. Their results are discarded, so tasks must
        write their own output.

        Raises:
            ClusterNotFound: The cluster has ended.

        Example:
            >>> futures = client.map(member, range(300))
            >>> cluster.close_when_done()
        """
        self._require_live()
        marks = clients.hand_over_futures(clients.of(self._record))
        if marks:
            control.call(self._record, AwaitFlush(marks), timeout=660)
        self._order("finish", Order(inside=workflow.is_current(self._record)))

    def _expect_verdict(self, what: str, failure: str | None = None) -> None:
        """Should this process be killed, the cluster's own end is then no success."""
        if self._watcher:
            with suppress(OSError):  # the head reads it within a second
                self._record.store_order("script", ScriptOrder(what, failure))

    def __enter__(self) -> "MPICluster":
        self._expect_verdict("its with block")
        return self

    def __exit__(self, _kind: object, error: BaseException | None = None, *_: object) -> None:
        as_told = outcome.of_error(error, "its with block")
        if self._record.order("finish"):
            if as_told:
                self._expect_verdict(
                    "its with block", f"its with block raised {type(error).__name__}"
                )
                run_end.judge_after_end(self._record.launches()[0], as_told)
            return
        self._close(dependents=False, by="the end of a with block", as_told=as_told)

    async def __aenter__(self) -> "MPICluster":
        try:
            return await self.__enter__()
        except BaseException as error:  # the block's end will not come
            await self.__aexit__(type(error), error)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None = None, *_: object) -> None:
        await awaiting.in_thread(partial(self.__exit__, kind, error))


class _Clusters(list[MPICluster]):
    """A list that shows as a table."""

    def _infos(self) -> Iterator[Info]:
        return (cluster._snapshot(ask=False) for cluster in self)

    def __repr__(self) -> str:
        return display.table(self._infos())

    def _repr_html_(self) -> str:
        from .show.cards import table

        return table(self._infos())


def _onlooker(workdir: Path, stored: records.Fields) -> MPICluster:
    """Pickles hold this name."""
    record = Record(workdir, records.check(stored, ClusterFile, "The pickled cluster"))
    return MPICluster._on(record, is_driver=False)
