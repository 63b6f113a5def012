"""The real head, with Dask's scheduler and the store, over a batch system, ranks and workers that
exist only in memory. Time jumps to the next event, so an hour takes a few seconds."""

import asyncio
import errno
import logging
import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import distributed.scheduler
from dask.task_spec import Task
from dask.utils import key_split
from distributed.comm import CommClosedError
from distributed.core import Status
from tornado.iostream import StreamClosedError

from mpicluster.base import files, records
from mpicluster.base.states import JobState
from mpicluster.engine.dask_worker import QuietWorker
from mpicluster.errors import ClusterError, SubmissionDeferred, Unanswered
from mpicluster.head import scheduler as head_module
from mpicluster.head import supervisor
from mpicluster.jobs import faults, poller
from mpicluster.jobs.tracker import Tracker
from mpicluster.net import network, node_sizes
from mpicluster.net.messages import Hello
from mpicluster.net.needs import POOL, SHAPE, Shape
from mpicluster.net.reservation_messages import (
    ADMITTED,
    OFFER,
    OPERATION,
    Ask,
    Assignment,
    Drop,
    Offer,
    Release,
    ToWorker,
)
from mpicluster.store.formats import Endpoint, SizeOrder, StopOrder
from mpicluster.store.record import Launch

TCP_TIMEOUT = 240


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        super().__init__()
        self.time = clock.monotonic
        self._selector.select = lambda timeout: clock.sleep(timeout + 1e-9) or []

    def run_in_executor(self, _, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Pipe:
    """The head's end of a connection, and of Dask's batched stream over it."""

    peer_address = local_address = "tcp://pipe"

    def __init__(self, on_message=None, **_):
        self._inbox, self._on_message, self._is_closed = asyncio.Queue(), on_message, False

    def put(self, message):
        self._inbox.put_nowait(message)

    def cut(self, error=None):
        closed = CommClosedError()
        closed.__cause__ = StreamClosedError(error)
        self.put(closed)

    async def read(self, **_):
        if isinstance(message := await self._inbox.get(), Exception):
            self._is_closed = True
            raise message
        return message

    def start(self, comm):
        self._on_message = comm._on_message

    def send(self, *messages):
        for message in messages:
            asyncio.get_running_loop().call_soon(lambda m=message: self._on_message(m))

    async def write(self, message, **_):
        self.send(message)

    def closed(self):
        return self._is_closed

    def abort(self):
        self._is_closed = True

    async def close(self):
        self.abort()


@dataclass(frozen=True)
class Work:
    seconds: float = 10
    #: GiB that a node must have, or its worker is killed.
    memory: int = 1
    fails: bool = False
    #: With a shape it has processes of its own, which use so many MiB. If it is nested, it asks for
    #: them once it runs.
    shape: Shape | None = None
    uses: int = 0
    is_nested: bool = False


def _named(name, work):
    def function(number):
        """Never called."""

    function.__name__ = name
    if work.shape and not work.is_nested:
        setattr(function, SHAPE, work.shape)
    return function


class Worker:
    """It has one thread, which a task does not need while it calls for processes of its own."""

    def __init__(self, job, rank):
        self.job, self.world, self.rank = job, job.world, rank
        self.address = f"tcp://10.0.{job.id}.{rank}:{next(job.world.ports)}"
        self.pipe, self._queue, self._running = Pipe(self._hear), {}, None
        self.is_draining, self._budget, self._last_durations, self.began = False, None, {}, {}
        self.world.workers[self.address] = self
        launch, self._calls, self._inboxes = job.launch, {}, {}
        cores = launch.job.cpus
        memory = node_sizes.memory_for_tasks(
            node_sizes.memory_for_workers(launch.job.memory, False), 1
        )
        offer = records.plain(Offer(cores, launch.job.gpus or 0, memory, tuple(range(cores))))
        joining = self.world.head.add_worker(
            self.pipe,
            address=self.address,
            name=f"{launch.pool}-{launch.number}-{rank}-0",
            resources={},
            metrics=defaultdict(int, bandwidth={"total": 1e8, "workers": {}, "types": {}})
            | {"spilled_bytes": {"memory": 0, "disk": 0}, "digests_total_since_heartbeat": {}},
            versions={},
            **dict(status="running", server_id=self.address, nthreads=1, memory_limit=2**30),  # noqa: C408
            **dict(now=self.world.clock.time(), services={}, local_directory="", nanny=""),  # noqa: C408
            **dict(extra={OFFER: offer}, stimulus_id="join", resolve_address=False),  # noqa: C408
        )
        self.world.spawn(joining)

    def _hear(self, message):
        if message.get("op") == OPERATION:
            self._hear_of_room(records.check(message["message"], ToWorker, "the head"))
        elif message.get("op") == "compute-task" and message["annotations"].get(ADMITTED):
            given = records.check(message["annotations"][ADMITTED], Assignment, "the head")
            self._begin_call(message["key"], message["run_id"], given)
        elif message.get("op") == "compute-task":
            self._queue[message["key"]] = message
        elif message.get("op") == "mpicluster-time":
            QuietWorker._hear_budget(self, message["budget"])
        elif message.get("op") == "free-keys":
            for key in message["keys"]:
                self._queue.pop(key, None)
        elif message.get("op") == "worker-status-change":
            self.is_draining = message["status"] != "running"
        self._next()

    def _next(self):
        if self._queue and not (self._running or self.is_draining or self.job.has_left):
            key = min(self._queue, key=lambda key: self._queue[key]["priority"])
            self._running = self.world.spawn(self._run(key, self._queue.pop(key)["run_id"]))

    async def _run(self, key, run_id):
        work, began = self.world.work[key], self.world.clock.time()
        if (is_refused := self._is_too_long(key)) or work.shape:
            if not is_refused:
                self._begin_call(key, run_id)
            self._running = None
            return self._next()
        self.world.starts[key] += 1
        self.began = {key: began}
        if work.memory * 2**30 > self.job.launch.job.memory:
            await asyncio.sleep(1)
            self.job.ranks[self.rank].put({"op": "memory", "worker": self.address, "used": 1})
            return self.crash()
        await asyncio.sleep(work.seconds)
        await self._finish(key, run_id, began)
        self.began, self._running = {}, None
        self._next()

    def _is_too_long(self, key):
        if seconds := QuietWorker._time_lacking_for(self, key, key_split(key)):
            self.pipe.put({"op": "mpicluster-too-long", "key": key, "seconds": seconds})
            self._reschedule(key)
        return seconds

    def _reschedule(self, key):
        self.pipe.put({"op": "reschedule", "key": key, "stimulus_id": "again"})

    async def _finish(self, key, run_id, began):
        work = self.world.work[key]
        await self.job.network.wait()
        self.world.finishes[key] += 1
        self._last_durations[key_split(key)] = work.seconds
        stopped = {"action": "compute", "start": began, "stop": self.world.clock.time()}
        report = {"key": key, "run_id": run_id, "stimulus_id": "done", "startstops": [stopped]}
        if work.fails:
            self.pipe.put(
                report
                | {"op": "task-erred", "exception": b"", "exception_text": "ValueError('bad')"}
            )
        else:
            sizes = {"nbytes": 8, "type": b"", "typename": "int", "metadata": {}}
            self.pipe.put(report | sizes | {"op": "task-finished", "status": "OK"})

    # As a worker's caller does

    def _hear_of_room(self, said):
        if inbox := self._inboxes.get(said.reservation):
            inbox.put_nowait(said)
        elif not isinstance(said, Drop):
            self.world.spawn(self._ask(Release(said.reservation)))

    async def _ask(self, message):
        await self.job.network.wait()
        await self.world.head.supervisor.reservations.answer(records.plain(message))

    def _begin_call(self, key, run_id, given=None):
        self._calls[key] = self.world.spawn(self._call(key, run_id, given))

    async def _call(self, key, run_id, given):
        shape, outcome = self.world.work[key].shape, "memory"
        if given and self._is_too_long(key):
            return
        while outcome == "memory":
            name = given.reservation if given else f"asked-{next(self.world.ports)}"
            inbox = self._inboxes[name] = asyncio.Queue()
            if not given:
                await self._ask(Ask(name, shape, self.address, key, key_split(key)))
            outcome = said = given or await inbox.get()
            began = self.world.clock.time()
            if isinstance(said, Assignment):
                outcome = await self._run_ranks(key, said, inbox)
                shape = said.shape.climbed("memory")
            del self._inboxes[name]
            if not given or outcome != "done":
                await self._ask(Release(name, "memory" if outcome == "memory" else None))
            if given:
                break
        if outcome == "done":
            await self._finish(key, run_id, began)
        elif getattr(outcome, "error", None):
            report = {"op": "task-erred", "key": key, "run_id": run_id, "stimulus_id": "refused"}
            self.pipe.put(
                report | {"exception": b"", "exception_text": outcome.error, "startstops": []}
            )
        else:
            self._reschedule(key)

    async def _run_ranks(self, key, given, inbox):
        work, taken = self.world.work[key], self.world.cores_taken
        own = {(part.worker, core) for part in given.parts for core in part.cores}
        assert len(own) == given.shape.cores and taken.isdisjoint(own), "a core is shared"
        is_too_large = given.shape.memory and work.uses * 2**20 > given.shape.memory[0]
        self.world.starts[key] += not is_too_large
        taken |= own
        try:
            return await asyncio.wait_for(inbox.get(), 1 if is_too_large else work.seconds)
        except asyncio.TimeoutError:
            return "memory" if is_too_large else "done"
        finally:
            taken -= own

    def leave(self, error=None):
        self.is_draining = True
        self.pipe.cut(error)
        for routine in filter(None, [self._running, *self._calls.values()]):
            routine.cancel()

    def crash(self):
        self.leave()
        self.job.ranks[self.rank].put({"op": "died", "worker": self.address, "status": -9})
        asyncio.get_running_loop().call_later(1, self.job.start_worker, self.rank)

    async def mpicluster_drain(self):
        self.is_draining = True
        return list(self._queue)

    async def gather(self, who_has):
        return {"status": "OK"}

    def __getattr__(self, name):
        if not name.startswith("mpicluster_"):
            raise AttributeError(name)
        return lambda **_: asyncio.sleep(0)


class Job:
    def __init__(self, world, job_id):
        self.world, self.id, self.system = world, job_id, world.system
        self.launch = Launch.open(self.system.jobs[job_id].folder)
        self.limit, self.started_at, self.has_left = self.launch.job.walltime, None, False
        self.ranks, self.workers, self.network = {}, {}, asyncio.Event()
        self.network.set()
        self._life = world.spawn(self._live())

    @property
    def is_running(self):
        return self.started_at is not None and not self.has_left

    async def _live(self):
        await asyncio.sleep(self.world.queue_seconds)
        while sum(job.is_running for job in self.world.jobs.values()) >= self.world.most_running:
            await asyncio.sleep(2)
        self.system.start(self.id, up=False)
        self.started_at = self.world.now
        told = {"outcome.json", "verdict.json"}.intersection(os.listdir(self.launch.folder))
        if told or self.world.has_ended:
            return self.end("finished", status=0)
        for rank in range(self.launch.nodes):
            self.ranks[rank] = pipe = Pipe(self._obey)
            hello = Hello(self.launch.number, rank, f"node{rank}", 1, 2**30, 1, self.limit)
            self.world.spawn(self.world.head.supervisor.group_jobs.serve_rank(pipe, hello))
            self.start_worker(rank)
        while (used := self.world.now - self.started_at) < self.limit:
            self.system.show(self.id, JobState.RUNNING, time_limit=self.limit, time_used=used)
            for rank, pipe in self.ranks.items() if self.network.is_set() else ():
                pipe.put({"op": "usage", "cpu": 0, "peak": 0})
                if state := self.world.head.workers.get(self.workers[rank].address):
                    state.last_seen = now = self.world.clock.time()
                    began, tasks = self.workers[rank].began.items(), self.world.head.tasks
                    state.executing = {tasks[key]: now - at for key, at in began}
            await asyncio.sleep(3)
            if self.world.has_ended:  # which its first process sees in the head's files
                self.end("crash", status=1)
        self.end("walltime", status=143, signal="TERM")

    def start_worker(self, rank):
        if not self.has_left:
            self.workers[rank] = Worker(self, rank)

    def _obey(self, order):
        if order["op"] == "exit" and self.network.is_set() and self.is_running:
            self.end("crash" if order["status"] else "finished", status=order["status"])

    def hang_up(self, error=None):
        for pipe in self.ranks.values():
            pipe.cut(error)
        for worker in self.workers.values():
            worker.leave(error)

    def end(self, cause, **how):
        if not self.has_left:
            self.has_left = True
            if self.started_at is not None:
                self.world.node_seconds += self.launch.nodes * (self.world.now - self.started_at)
            self.hang_up()
            self.system.end(self.id, cause, **how)
            self._life.cancel()

    async def lose_network(self, seconds):
        self.network.clear()
        await asyncio.sleep(min(seconds, TCP_TIMEOUT))
        if seconds > TCP_TIMEOUT and not self.has_left:
            self.hang_up(TimeoutError(errno.ETIMEDOUT, "timed out"))
            self.launch.declare(faults.cut_off("node0"))
            self.end("crash", status=1)
        self.network.set()


class SimulatedHead(head_module.Head):
    has_closed = False

    def start_http_server(self, *_, **__):
        self.http_application = SimpleNamespace(add_application=lambda _: None)

    async def close(self, timeout=None, reason=""):
        await self.supervisor.wind_up("the test")
        self.remove_scratch()
        self.has_closed = True


class World:
    """`run(story)` awaits `story()`, in which tasks are submitted and faults befall the cluster."""

    queue_seconds, most_running = 5, math.inf
    #: Of the workers' jobs that have ended.
    node_seconds = 0

    def __init__(self, system, monkeypatch, **keywords):
        self.system, self.clock = system, system.clock
        self.cluster = system.cluster(**{"head": "job", "tls": False, "grace": None} | keywords)
        self.record, self._began = self.cluster._record, self.clock.monotonic()
        self.jobs, self.workers, self.work = {}, {}, {}
        self.starts, self.finishes, self.ports = Counter(), Counter(), iter(range(1, 60_000))
        self._too_many, self.cores_taken = Counter(), set()
        self.has_ended, self._routines, self._faults = False, [], []
        self._disk_fault, self._lost_replies, self._unlisted = None, 0, set()
        self._patch(monkeypatch)

    @property
    def now(self):
        return self.clock.monotonic() - self._began

    def _patch(self, monkeypatch):
        system, submit, poll = self.system, self.system.submit, self.system.poll

        def submitted(job, script):
            job_id = submit(job, script)
            asyncio.get_running_loop().call_soon(self._add_job, job_id)
            if self._lost_replies:
                self._lost_replies -= 1
                raise Unanswered("Socket timed out")
            return job_id

        def cancel(job_id):
            system._answer()
            self._add_job(job_id).end("cancelled", status=143, signal="TERM")

        def listing(ids):
            """A job that is both silent and unlisted for long has ended, for all one can tell."""
            hidden = {job.id for job in self.running() if job.network.is_set()} & self._unlisted
            return {id: seen for id, seen in poll(ids).items() if id not in hidden}

        def fallible(function, *numbers):
            def call(*arguments):
                if self._disk_fault in numbers:
                    raise OSError(self._disk_fault, os.strerror(self._disk_fault))
                return function(*arguments)

            return call

        system.submit, system.cancel = submitted, cancel
        system.poll = listing
        monkeypatch.setattr(files, "_create", fallible(files._create, errno.ENOSPC, errno.EIO))
        monkeypatch.setattr(files, "names", fallible(files.names, errno.EIO))
        monkeypatch.setattr(supervisor, "STEP_SECONDS", 2)
        monkeypatch.setattr(head_module, "_interfaces", lambda _: network.LOOPBACK)
        monkeypatch.setattr(head_module.setup, "keep_freed_memory", lambda: None)
        monkeypatch.setattr(distributed.scheduler, "BatchedSend", Pipe)
        monkeypatch.setattr(distributed.scheduler, "time", self.clock.time)
        monkeypatch.delenv("MPICLUSTER_JOB_START", raising=False)

    def _add_job(self, job_id):
        if job_id not in self.jobs:
            fault, self._disk_fault = self._disk_fault, None
            self.jobs[job_id], self._disk_fault = Job(self, job_id), fault
        return self.jobs[job_id]

    def spawn(self, routine):
        task = asyncio.ensure_future(routine)
        task.add_done_callback(lambda t: t.cancelled() or self._faults.append(t.exception()))
        self._routines.append(task)
        return task

    # What the user does

    def submit(self, *work, kind="task", resources=None, pool=None, client="driver"):
        keys = [f"{kind}-{len(self.work) + number:032x}" for number in range(len(work))]
        for key, item in zip(keys, work, strict=True):
            self.work[key] = item
            task = self.head.new_task(
                key, Task(key, _named(kind, item), len(self.work) - 1), "released"
            )
            task.priority, task.resource_restrictions = (0, len(self.work)), resources
            task.annotations = {POOL: pool} if pool else None
        self.head.client_desires_keys(keys, client)
        self.head.supervisor.tasks.update_graph(self.head)
        self.head.transitions(dict.fromkeys(reversed(keys), "waiting"), "submit")
        return keys

    def unfinished(self):
        tasks = map(self.head.tasks.get, self.work)
        return [task.key for task in tasks if task and task.state not in ("memory", "erred")]

    def errors(self):
        return {t.key: t.exception_text for t in self.head.tasks.values() if t.state == "erred"}

    def notices(self):
        return "\n".join(text for _, text in self.head.supervisor.reporter.kept.notices)

    async def order(self, name, order):
        await self.head.supervisor._apply_order(name, order)

    async def scale(self, minimum, maximum=None, pool="default", **more):
        await self.order(f"size-{pool}", SizeOrder(minimum, maximum or minimum, **more))

    async def until(self, condition, seconds=7200):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline, (
                f"{len(self.unfinished())} wait: {self.system.listed}\n{self.notices()}"
            )
            assert not any(self._faults), [fault for fault in self._faults if fault]
            await asyncio.sleep(1)

    async def finish_work(self):
        await self.until(lambda: not self.unfinished() or self.head.has_closed)
        assert not self.head.has_closed, self.record.launches()[0].outcome()

    # Faults

    def running(self):
        return [job for job in self.jobs.values() if job.is_running and job.ranks]

    async def silence_controller(self, seconds):
        self.system.is_down = True
        await asyncio.sleep(seconds)
        self.system.is_down = False

    async def break_disk(self, number, seconds):
        self._disk_fault = number
        await asyncio.sleep(seconds)
        self._disk_fault = None

    async def unlist(self, job, seconds):
        self._unlisted.add(job.id)
        await asyncio.sleep(seconds)
        self._unlisted.discard(job.id)

    def fill_quota(self, refusals):
        refusal = "Slurm refused the job:\nQOSMaxSubmitJobPerUserLimit\nJob violates a policy"
        self.system.refusals += [SubmissionDeferred(refusal)] * refusals

    def lose_next_reply(self):
        self._lost_replies += 1

    def requeue(self, job):
        job.end("cancelled", status=143, signal="TERM")
        self.system.show(job.id, JobState.QUEUED)
        job.has_left, job.started_at = False, None

    # The invariants

    async def _check(self):
        driver = Tracker(self.record.in_folder(self.record.folder))
        while True:
            await asyncio.sleep(10)
            try:
                driver.look().settle()
            except (OSError, ClusterError):
                assert self._disk_fault
            for job in self.running():
                assert "verdict.json" not in os.listdir(job.launch.folder), self.notices()
            tokens = Counter(job.token for job in self.system.jobs.values())
            assert max(tokens.values()) == 1, "a job was submitted twice"
            if not self.has_ended:
                self._check_size()

    def _check_size(self):
        """Beyond the maximum there are only jobs that the head is getting rid of."""
        for pool in self.head.supervisor.pools.values():
            self._check_size_of(pool)

    def _check_size_of(self, pool):
        groups = self.head.supervisor.group_jobs.groups
        kept = [
            job.launch.nodes
            for job in self.jobs.values()
            if not job.has_left
            and job.launch.pool == pool.name
            and not (group := groups[job.launch.number]).released_at
            and not (group.silent_since or group.number in pool.history.leaving)
            and not (job.launch.folder / "outcome.json").exists()
        ]
        is_over = sum(kept) > max(1, pool.target.maximum)  # one may have to hold results
        self._too_many[pool.name] = self._too_many[pool.name] + 1 if is_over else 0
        assert self._too_many[pool.name] < 2, "more nodes than wanted"
        for group in pool.groups.values():
            if group.is_up and self.clock.monotonic() - group.up_at > 5 and not group.silent_since:
                assert group.report().kept_for, "a job runs, and status gives no reason"

    async def _main(self, story):
        self.system.start("1", up=False)
        self.head = head = SimulatedHead(self.record.launches()[0])
        head.status = Status.running
        head.rpc = lambda addr: self.workers[addr]
        head.rpc.remove = lambda *_, **__: None
        await head.supervisor.start([Endpoint("lo", "127.0.0.1", 1, "tcp://127.0.0.1:1")])
        self.spawn(self._check())
        await story()
        await self.order("stop", StopOrder("the test"))
        await self.until(lambda: head.has_closed)
        self.has_ended, self.notices_at_end = True, self.notices()
        for routine in list(head.supervisor.group_jobs._routines):
            routine.cancel()
        self.system.end("1", "finished", status=0)
        await self.until(lambda: all(job.has_left for job in self.jobs.values()), 900)

    def run(self, story):
        loop = JumpingLoop(self.clock)
        try:
            loop.run_until_complete(self._main(story))
        finally:
            logging.disable(logging.ERROR)  # Dask logs each cancellation
            while left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(left, timeout=1))
            logging.disable(logging.NOTSET)
            loop.close()
            self._disk_fault = None
            poller._pollers.clear()  # or the next look may have an answer from before the end
        return self
