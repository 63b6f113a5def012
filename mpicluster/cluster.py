"""MPICluster: a handle on a cluster's folder. Dropping it only starts `grace`."""

import builtins
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import __version__, batch
from .base import files, records
from .base.notices import logger
from .base.states import Cause, Verdict
from .base.units import parse_duration, parse_timeout
from .driver import awaiting, dask_conventions, waiting, watcher
from .engine import client_timeouts, clients
from .errors import ClusterError, ClusterNotFound, InvalidRequest, did_you_mean
from .jobs import causes, snapshot, tracker
from .jobs.snapshot import Attempt, Info
from .manage import run_end, selection, workflow
from .manage.stopping import Stop, caller, stopped_by
from .net import control, keys, needs
from .net.messages import AwaitFlush
from .request import options
from .request.values import optional, whole
from .show import display
from .store.formats import ClusterFile, Order, SizeOrder
from .store.record import SCHEDULER_FILE, SCRIPT, Launch, Record

if TYPE_CHECKING:
    from distributed import Client
    from distributed.security import Security
    from typing_extensions import Unpack


class MPICluster:
    """A Dask cluster that runs as MPI batch jobs.

    Make one with `slurm` or another system's constructor, `local` or `from_spec`, or get one back
    with `load`.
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
        self._record, self._tracker = record, tracker.Tracker(record)
        self._address, self._is_closed, self._watcher = None, False, None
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
        if parents := [item._record for item in items if isinstance(item, MPICluster)]:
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
        """Submit a cluster to Slurm, and return at once. None is the site's default."""
        return cls._create("slurm", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.GridEngineKeywords)
    def gridengine(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.GridEngineKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to Grid Engine, and return at once. None is the site's default."""
        return cls._create("gridengine", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.PbsKeywords)
    def pbs(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.PbsKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to PBS, and return at once. None is the site's default."""
        return cls._create("pbs", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.LsfKeywords)
    def lsf(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.LsfKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to LSF, and return at once. None is the site's default."""
        return cls._create("lsf", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.FluxKeywords)
    def flux(
        cls,
        account: str | None = None,
        queue: options.Queue = None,
        **keywords: "Unpack[options.FluxKeywords]",
    ) -> "MPICluster":
        """Submit a cluster to Flux, and return at once. None is the site's default."""
        return cls._create("flux", {"account": account, "queue": queue, **keywords})

    @classmethod
    @options.spelled_out(options.Keywords)
    def local(cls, **keywords: "Unpack[options.Keywords]") -> "MPICluster":
        """Run the same job under mpiexec on this machine."""
        return cls._create(batch.LOCAL, {**keywords})

    @classmethod
    @options.spelled_out(options.Keywords, nworkers=None, walltime=None)
    def allocation(cls, **keywords: "Unpack[options.Keywords]") -> "MPICluster":
        """Run in the batch job that this process is already in: by default on all its nodes, and
        for as long as it lasts. Nothing is submitted, and `close` leaves that job as it was."""
        return cls._create(batch.ALLOCATION, {**keywords})

    @classmethod
    def from_spec(cls, path: str | os.PathLike[str], **overrides: Any) -> "MPICluster":
        """Submit what a YAML or JSON spec asks for. Keywords override the spec's."""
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
        """Reconnect, by name or workdir. By default: the newest live cluster that was started
        from this folder, else the only live one."""
        return cls._on(selection.find(target, settle=True), is_driver=True)

    @classmethod
    def list(cls, all: bool = False) -> "builtins.list[MPICluster]":
        """This user's clusters that have a job; with `all`, the ended ones too."""
        listed = tracker.listed(ended_too=all)
        return _Clusters(cls._on(seen.record, is_driver=False) for seen in listed)

    @classmethod
    def current(cls) -> "MPICluster":
        """The cluster that this task, or this script under `mpicluster run`, runs in."""
        return cls._on(workflow.current(), is_driver=False)

    # What it is

    @property
    def name(self) -> str:
        return self._record.request.name

    @property
    def workdir(self) -> Path:
        return self._record.workdir

    @property
    def job_script(self) -> str:
        return str(self._record.stored.job_script)

    @property
    def script_path(self) -> Path:
        return self.workdir / SCRIPT

    @property
    def scheduler_file(self) -> Path:
        return self.workdir / SCHEDULER_FILE

    @property
    def submit_time(self) -> datetime | None:
        return snapshot.submit_time(self._record) if self._record.launches() else None

    @property
    def job_id(self) -> str | None:
        return None if self._is_closed else self._snapshot(ask=False).job_id

    # How it is

    def _snapshot(self, *, ask: bool) -> Info:
        info = snapshot.take(self._tracker.look(ask=ask))
        if self._watcher and (info.ends_because or "").endswith("(grace)"):
            # The head has yet to notice that it has a driver again.
            return replace(info, ends_in=info.time_left, ends_because="walltime")
        return info

    def info(self) -> Info:
        """One frozen snapshot: state, reason, jobs, workers, time left."""
        if (on_loop := self._loops.is_here()) and not self._watcher:
            self._loops.look_aside(self._tracker.look)
        return self._snapshot(ask=not on_loop)

    @property
    def status(self) -> str | None:
        """ "Q" queued or starting, "R" running, "F" failed, None closed or finished."""
        if self._is_closed:
            return None
        if clients.asking()[0]:  # at each heartbeat, and only to compare it with Dask's "closed"
            return "R"
        return self.info().status

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """Each launch of a group, the first and the current included."""
        return self.info().attempts

    def logs(self) -> str:
        """What the jobs have written so far."""
        launches = self._record.launches()
        texts = [files.read_text(launch.log) or "" for launch in launches]
        if len(launches) > 1:
            texts = [f"==> {job} <==\n{text}" for job, text in zip(launches, texts, strict=True)]
        return "\n".join(texts).encode(errors="replace").decode()

    def get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: bool | Iterable[str] = True
    ) -> Any:
        """As Dask's clusters give them: "Cluster" is `logs()`; the others last while it runs."""

        def fetch() -> dict[str, str]:
            of_jobs = self.logs() if cluster else None
            return dask_conventions.logs(self._tracker.look(), of_jobs, scheduler, workers)

        return awaiting.in_thread(fetch) if self._loops.is_here() else fetch()

    @property
    def scheduler_info(self) -> dict[str, Any]:
        """As Dask's clusters give it. It has no workers unless the cluster runs."""
        return dask_conventions.scheduler_info(self._tracker.look(ask=False))

    def __repr__(self) -> str:
        try:
            return (
                display.NO_CLUSTER
                if self._is_closed
                else display.one_line(self._snapshot(ask=False))
            )
        except Exception as error:
            return f"Failed: its state cannot be read: {error}"

    def _repr_html_(self) -> str:
        from .show.cards import card

        return card(self._record, lambda: self._snapshot(ask=False))

    def _ipython_display_(self) -> None:
        """Raises NotImplementedError, to have the plain card shown."""
        from .show.cards import show_live

        spare = MPICluster._on(self._record, is_driver=False)
        show_live(self, spare, lambda: self._snapshot(ask=False))

    # Connecting

    def _wait(self, goal: waiting.Goal, timeout: object) -> tracker.Observation:
        seconds, own = parse_timeout(timeout), self._watcher
        if own is None:
            return waiting.wait(self._tracker, goal, seconds, lambda _: None)
        with own.paused():
            return waiting.wait(self._tracker, goal, seconds, own.relay)

    def wait(self, timeout: Any = None) -> None:
        """Return when all workers have joined, or raise with the reason why they will not.
        A bare timeout is seconds."""
        self._wait(waiting.all_joined, timeout)

    def wait_for_workers(self, n_workers: int, timeout: Any = None) -> Any:
        """Counts Dask workers, not nodes."""

        wait, goal = partial(self._wait, timeout=timeout), waiting.has_workers(n_workers)
        client, is_asynchronous = clients.asking()
        if is_asynchronous or (self._loops.is_here() and not client):
            return awaiting.wait_in_thread(wait, goal)
        wait(goal)
        return None

    def _find_address(self, goal: waiting.Goal, timeout: object) -> None:
        from .driver import by_address

        observation = self._wait(goal, timeout)
        if observation.head.endpoints:  # else it was given up
            self._address = self._address or _address_of(observation)
            by_address.register()

    def __await__(self) -> Generator[Any, None, "MPICluster"]:
        """Until the cluster runs, as `Client(cluster)` waits."""

        def find(timeout: float | None) -> Any:
            wait = partial(self._find_address, timeout=timeout)
            return awaiting.wait_in_thread(wait, waiting.is_running)

        async def until_running(client: Any) -> "MPICluster":
            if client is None:
                self._loops.note()
            await (find(None) if client is None else self._loops.connect(client, find))
            return self

        return until_running(clients.asking()[0]).__await__()

    @property
    def scheduler_address(self) -> str:
        """Waits until the cluster runs."""
        client, is_asynchronous = clients.asking()
        if is_asynchronous and client.status == "newly-created":  # it awaits us, and asks again
            self._loops.timeouts[client] = client_timeouts.given()
            return self._address or ""
        if client and (error := self._loops.errors.pop(client, None)):
            raise error
        if not (self._address and (is_asynchronous or self._loops.is_here())):
            try:
                self._find_address(waiting.is_running, client_timeouts.given())
            except AttributeError as error:  # Client would take it for "this is no cluster"
                raise ClusterError(f"The scheduler's address cannot be found: {error}") from error
        return str(self._address)

    @property
    def security(self) -> "Security":
        from distributed.security import Security

        from .engine import setup

        setup.in_driver()
        return Security(**keys.security_settings(self._record))

    @property
    def dashboard_link(self) -> str | None:
        """On this host, with a secret token. None unless the cluster runs."""
        from .dashboard import link

        return None if self._is_closed else link(self._record)

    def get_client(self, **keywords: Any) -> "Client":
        from distributed import Client

        return Client(self, **keywords)

    # Size

    def _pools_named(self, name: str | None) -> Sequence[str]:
        pools = self._record.request.pools
        if name is not None and name not in pools:
            hint = did_you_mean(name, pools) or "."
            raise InvalidRequest(
                f"There is no pool {name!r}{hint} The pools are: {', '.join(pools)}."
            )
        return [name] if name else [*pools]

    def _store(self, name: str, order: Order) -> None:
        try:
            self._record.store_order(name, order)
        except OSError as error:
            raise ClusterError(f"Cannot write to {self.workdir}: {error}") from error

    def _order(self, name: str, order: Order) -> Any:
        self._store(name, order)
        deliver = partial(control.deliver, self._record, name, order)
        if self._loops.is_here():
            return awaiting.in_thread(deliver)
        deliver()
        return None

    def _require_live(self) -> None:
        if not (observation := self._tracker.look(ask=not self._loops.is_here())).is_live:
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
        """Ask for `n` nodes, and return at once. The group that holds the head always stays.
        `jobs` is dask-jobqueue's word for `n`."""
        dask_conventions.refuse(self.scale, other)
        if (n := dask_conventions.nodes("n", n, "jobs", jobs)) is None:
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
        """Follow Dask's own target between these numbers of nodes, driver or no driver. Idle nodes
        are kept for `idle`, by default 5 s."""
        dask_conventions.refuse(self.adapt, other)
        minimum = dask_conventions.nodes("minimum", minimum, "minimum_jobs", minimum_jobs)
        maximum = dask_conventions.nodes("maximum", maximum, "maximum_jobs", maximum_jobs)
        names = self._pools_named(pool)
        if len(names) > 1:
            raise InvalidRequest(f"Say which pool, one of {', '.join(names)}.")
        if maximum is None:
            raise InvalidRequest("adapt needs a maximum, since nodes cost money.")
        try:
            minimum, maximum = whole(0)(minimum), whole(0)(maximum)
        except InvalidRequest as error:
            raise InvalidRequest(f"The number of nodes {error}") from None
        if minimum > maximum:
            raise InvalidRequest(f"The minimum, {minimum}, is above the maximum, {maximum}.")
        kept = options.parse({"idle": idle}, {"idle": optional(parse_duration)}, "")["idle"]
        size = self._record.request.pools[names[0]].nworkers
        if self._record.request.system == batch.ALLOCATION and (minimum, maximum) != (size, size):
            from .request.within_allocation import NO_NEW_JOB

            raise InvalidRequest(f"Another size {NO_NEW_JOB}.")
        self._require_live()
        return self._order(f"size-{names[0]}", SizeOrder(minimum, maximum, idle=kept))

    @contextmanager
    def pool(self, name: str) -> Iterator[None]:
        """What is submitted or computed inside this block runs only in that pool."""
        import dask

        self._pools_named(name)
        if (head := self._record.head()).beat and head.version != __version__:
            raise ClusterError("This cluster is of another version, which names pools differently.")
        with dask.annotate(**{needs.POOL: name}):
            yield

    # Ending

    def close(self, dependents: bool = False, *, drain: bool = False) -> Any:
        """End the cluster, and return once its jobs are gone. With `dependents`, first cancel
        this user's jobs that wait for it. With `drain`, the running tasks finish first."""
        if self._loops.is_here():  # Client.shutdown() too
            return awaiting.in_thread(lambda: self._close(dependents, drain=drain))
        self._close(dependents, drain=drain)
        return awaiting.Done()

    def _close(
        self,
        dependents: bool,
        by: str = "close()",
        drain: bool = False,
        as_told: Verdict | None = None,
    ) -> None:
        """`as_told` is how the driver's own work went, if it knows."""
        if self._is_closed or not self._record.launches():
            return
        if self._watcher:
            self._watcher.report_end()
            self._watcher.keep_quiet()
        observation = self._tracker.look().settle()
        act = Stop(caller(by), drain=drain)
        clients.dismiss_ended(self._record)
        if not workflow.runs_in(self._record):
            if drain:  # while our clients still want those tasks
                act.await_drain([observation])
            clients.close(clients.of(self._record))
            if dependents:  # first, as nothing is to be stopped if they cannot be listed
                act.cancel_dependents(observation.jobs)
                dependents = False
            if observation.is_live:
                _judge_run(observation.jobs[0].launch, as_told or stopped_by(act.by))
        workflow.run_stop(act, [observation], dependents)
        workflow.report_left(act)
        act.raise_problems()  # the watcher then goes on trying
        self._is_closed = True
        if self._watcher:
            self._watcher.relay(self._tracker.look(ask=False))  # the head's last words
            self._watcher.stop()
        for line in self._snapshot(ask=False).advice:
            logger.info(line)

    def close_when_done(self) -> None:
        """Hand this process's unfinished futures to the head, which ends the cluster after the
        last of them. Their results are then discarded, so tasks must write their own output."""
        self._require_live()
        if marks := clients.hand_over_futures(clients.of(self._record)):
            control.call(self._record, AwaitFlush(marks), timeout=660)
        self._order("finish", Order(inside=workflow.runs_in(self._record)))

    def __enter__(self) -> "MPICluster":
        return self

    def __exit__(self, _kind: object, error: BaseException | None = None, *_: object) -> None:
        if self._record.order("finish"):
            return
        as_told = None
        if error and not (isinstance(error, SystemExit) and not error.code):
            summary = f"was closed, as its with block raised {type(error).__name__}"
            as_told = Verdict(Cause.SCRIPT_FAILED, summary, tuple(str(error).splitlines()[:3]))
        self._close(dependents=False, by="the end of a with block", as_told=as_told)

    async def __aenter__(self) -> "MPICluster":
        try:
            return await self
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


def _judge_run(head: Launch, as_told: Verdict) -> None:
    is_script = as_told.cause is Cause.FINISHED
    patience = run_end.SCRIPT_PATIENCE if is_script else run_end.CLOSE_PATIENCE
    verdict = run_end.declare(head, as_told, patience)
    if verdict and verdict.cause is Cause.TASKS_FAILED:
        logger.warning(causes.explain(head, verdict))


def _address_of(observation: tracker.Observation) -> str:
    return control.reachable(observation.record, observation.head.endpoints, timeout=30).address
