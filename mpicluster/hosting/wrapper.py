"""The parent of each rank: starts it as its worker says, measures it, and tells how it has ended.

A launcher starts one for each rank, and it then connects to that rank's worker. For a task that
needs no launcher, the worker starts one itself, and uses it again. It is run as a script with
`python -I -S`, so that it starts in a few milliseconds, and imports only these modules.
"""

import errno
import marshal
import os
import select
import signal
import socket
import sys
import time

#: From the node: end the rank with SIGTERM; or kill it, as the node has run out of memory.
TERMINATE, KILL_FOR_MEMORY = signal.SIGURG, signal.SIGVTALRM
#: For a rank's children to follow it.
_LAST_SECONDS = 1.0
#: For the last words of a rank that has aborted. MPICH's MPI_Abort returns, and the rank goes on.
_ABORT_SECONDS = 0.1
#: After MPI_Abort, Open MPI's launcher sends SIGCONT at once, and SIGTERM a second later.
_SIGCONT_SECONDS, _SIGTERM_SECONDS = 0.05, 3.0
#: Once its worker is gone: for the job's SIGTERM to arrive here too.
ORPHAN_SECONDS = 0.5
#: Then for the rank to save its state. It is a copy of that in `base/timeouts.py`.
SIGNALLED_SECONDS = 25.0
_OF_RANK = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "SLURM_PROCID")
_PASSING = (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
#: For new descendants, of which a build or a shell's loop always has more.
_MOST_LOOKS = 5
_PR_SET_CHILD_SUBREAPER = 36
_NEVER = float("inf")
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any


def packed(message: "dict[str, Any]") -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(4, "big") + data


def _read(path: str) -> str:
    """Return the text of a file in /proc, or nothing if its process has ended."""
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _look_below(pid: int, but: "Container[int]") -> list[int]:
    found = [pid]
    for parent in found:  # which grows
        for thread in threads(parent):
            children = map(int, _read(f"/proc/{parent}/task/{thread}/children").split())
            found += [child for child in children if child not in but]
    return found[1:]


def descendants(pid: int, but: "Container[int]" = ()) -> list[int]:
    """Return all processes below this one, parents first, without `but` and their own.

    A look misses a process whose parent ends meanwhile, as its adopter has been passed by then.
    That is usual at a job's SIGTERM, so look until nothing new turns up.
    """
    found: dict[int, None] = {}
    for _ in range(_MOST_LOOKS):
        known = len(found)
        found.update(dict.fromkeys(_look_below(pid, but)))
        if len(found) == known:
            break
    return list(found)


def _kibibytes(text: str, field: str) -> int:
    words = text.partition(f"\n{field}:")[2].split(maxsplit=1)
    return int(words[0]) if words else 0


def memory(pids: list[int], *, is_exact: bool = False) -> int:
    """Return their bytes, less cached files. `is_exact` counts shared pages once, slowly."""
    total = 0
    for pid in pids:
        status = _read(f"/proc/{pid}/status")
        own, shared = _kibibytes(status, "RssAnon"), _kibibytes(status, "RssShmem")
        if is_exact or shared > own / 10:
            rollup = _read(f"/proc/{pid}/smaps_rollup")
            exact = _kibibytes(rollup, "Pss_Anon") + _kibibytes(rollup, "Pss_Shmem")
            total += exact or _kibibytes(rollup, "Pss")
        else:
            total += own + shared
    return total * 1024


def peak_and_present(pid: int) -> tuple[int, int]:
    """Return a process's peak and present memory. The peak also has spikes between looks."""
    status = _read(f"/proc/{pid}/status")
    of_files = _kibibytes(status, "RssFile")
    peak, present = _kibibytes(status, "VmHWM") - of_files, _kibibytes(status, "VmRSS") - of_files
    return max(peak, present) * 1024, present * 1024


def unlink_shared_memory(pids: list[int]) -> None:
    """For ranks that are about to be ended. MPICH removes its files only in MPI_Finalize."""
    for pid in pids:
        for line in _read(f"/proc/{pid}/maps").splitlines():
            if (start := line.find("/dev/shm/mpich_shm_")) >= 0:
                try:
                    os.unlink(line[start:])
                except OSError:  # another rank has been first
                    continue


def send_signal(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:  # it has ended
            continue


class Worker:
    """The connection to the rank's worker."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.is_gone = connection, False

    def tell(self, op: str, **fields: object) -> None:
        try:
            self.connection.sendall(packed({"op": op, **fields}))
        except OSError:  # `hear` finds that it is gone, and only that ends the rank
            return

    def hear(self) -> "tuple[dict[str, Any], list[int]]":
        """An order, with its files. It is empty if the worker is gone."""
        try:
            size, files, _, _ = socket.recv_fds(self.connection, 4, 3)
            data, length = b"", int.from_bytes(size, "big")
            while len(data) < length and (more := self.connection.recv(length - len(data))):
                data += more
            return marshal.loads(data), files
        except (OSError, EOFError):
            self.is_gone = True
            return {}, []


class PmiRelay:
    """Stands between MPICH's kind of MPI and its launcher, to learn how the rank has left MPI.
    Launchers do not agree on that, and srun takes no notice of it."""

    def __init__(self) -> None:
        self.number = int(os.environ["PMI_FD"])
        self.launcher = socket.socket(fileno=os.dup(self.number))
        self.rank, self.ranks_end = socket.socketpair()
        self.sockets = [self.launcher, self.rank]
        self.has_joined = self.is_in_mpi = self.has_aborted = self.has_spawned = False
        self.abort_code: int | None = None

    def pass_on(self, source: socket.socket) -> None:
        target = self.rank if source is self.launcher else self.launcher
        try:
            data = source.recv(65536)
            if source is self.rank:
                self._note(data)
            if data and not (self.has_aborted or self.has_spawned):  # we end the others ourselves
                target.sendall(data)
        except OSError:
            data = b""
        if not data:
            self.sockets.remove(source)

    def pass_on_rest(self) -> None:
        while self.rank in self.sockets and select.select([self.rank], [], [], 0)[0]:
            self.pass_on(self.rank)

    def state(self) -> "dict[str, Any]":
        """With all that the rank has said so far."""
        self.pass_on_rest()
        names = "has_joined", "is_in_mpi", "has_spawned", "has_aborted", "abort_code"
        return {name: getattr(self, name) for name in names}

    def _note(self, data: bytes) -> None:
        for message in data.replace(b";", b" ").split(b"cmd=")[1:]:
            command, *fields = message.split() or [b""]
            if command in (b"init", b"finalize"):
                self.is_in_mpi = command == b"init"
            self.has_joined |= self.is_in_mpi
            self.has_spawned |= command == b"spawn"
            self.has_aborted |= command == b"abort"
            for field in fields:
                name, _, value = field.partition(b"=")
                if self.has_aborted and name == b"exitcode" and value.lstrip(b"-").isdigit():
                    self.abort_code = int(value)


def _spawn(order: "dict[str, Any]", files: list[int], relay: PmiRelay | None) -> int:
    """`files` are its output, its errors, and for a server of functions its channel."""
    env = {**os.environ, **order["env"]} if order["inherits_env"] else order["env"]
    env = {name: value for name, value in env.items() if value is not None}
    actions: list[Any] = [(os.POSIX_SPAWN_OPEN, 0, order["stdin"], os.O_RDONLY, 0)]
    actions += [(os.POSIX_SPAWN_DUP2, files[0], 1), (os.POSIX_SPAWN_DUP2, files[1], 2)]
    if relay:
        actions.append((os.POSIX_SPAWN_DUP2, relay.ranks_end.fileno(), relay.number))
    os.set_inheritable(files[0], False)
    os.set_inheritable(files[1], False)
    argv = [*order["argv"], *map(str, files[2:])]
    keywords: Any = {"file_actions": actions, "setsigdef": (signal.SIGPIPE, signal.SIGXFSZ)}
    os.chdir(order["cwd"])
    try:
        return os.posix_spawn(order["path"], argv, env, **keywords)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return os.posix_spawn("/bin/sh", ["sh", order["path"], *argv[1:]], env, **keywords)


def _spawn_bound(order: "dict[str, Any]", files: list[int], relay: PmiRelay | None) -> int:
    if not order["cpus"]:
        return _spawn(order, files, relay)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, order["cpus"])
    try:
        return _spawn(order, files, relay)
    finally:
        os.sched_setaffinity(0, before)


class SpareReader:
    """Of the pipes that take a rank's output to its worker. At a job's end the worker dies first,
    and without a reader SIGPIPE would kill a rank that prints while it saves."""

    def __init__(self, write_ends: list[int]) -> None:
        self.pipes: list[int] = []
        for end in write_ends:
            try:
                self.pipes.append(os.open(f"/proc/self/fd/{end}", os.O_RDONLY | os.O_NONBLOCK))
            except OSError:  # only Linux has this way to a pipe's other end
                continue

    def discard(self, pipe: int) -> None:
        try:
            if not os.read(pipe, 65536):
                self.pipes.remove(pipe)
                os.close(pipe)
        except BlockingIOError:  # a dying worker has taken it
            return

    def close(self) -> None:
        while self.pipes:
            os.close(self.pipes.pop())


class Rank:
    def __init__(
        self,
        worker: Worker,
        signals: int,
        pid: int,
        relay: PmiRelay | None,
        reader: SpareReader,
        sign_of_job_end: str,
    ) -> None:
        """That file appears once the batch system has signalled the job."""
        self._worker, self._signals, self._pid, self._relay = worker, signals, pid, relay
        self._reader, self._sign_of_job_end = reader, sign_of_job_end
        self._kill_at, self._sigterm_due = _NEVER, 0.0
        self._is_terminated = False
        self._told_memory = 0
        #: What its worker is told.
        self.end: dict[str, Any] = {}

    def _family(self) -> list[int]:
        family = descendants(os.getpid())
        return family if family or "status" in self.end else [self._pid]

    def _has_children(self) -> bool:
        """Collects those that have ended."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self.end["cpu_seconds"] = self.end.get("cpu_seconds", 0) + sum(usage[:2])
            if pid == self._pid:
                self.end["status"] = os.waitstatus_to_exitcode(status)
                unit = 1 if sys.platform == "darwin" else 1024
                self.end["peak_memory"] = usage.ru_maxrss * unit

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _terminate(self) -> None:
        """Send SIGTERM, and only once: a second signal could spoil its saving."""
        if "status" not in self.end:
            self.end.setdefault("stopped_by", "order")
        if not self._is_terminated:
            self._is_terminated = True
            unlink_shared_memory(self._family())
            send_signal(self._family(), signal.SIGTERM)

    def _obey_signals(self) -> None:
        # Signals that came together are in no order, and after a SIGTERM we must send no other.
        for number in sorted(os.read(self._signals, 1024), key=lambda each: each == TERMINATE):
            if number == signal.SIGTERM and "status" not in self.end:  # the rank has had it too
                if self.end.setdefault("stopped_by", "signal") == "order":
                    # Another node has had it first, and its loss was the reason for that order.
                    self._kill_at = time.monotonic() + SIGNALLED_SECONDS
                self._is_terminated = True
            elif number == signal.SIGTERM and time.monotonic() < self._sigterm_due:
                self.end.setdefault("stopped_by", "signal")
            elif number == signal.SIGCONT and "PMIX_RANK" in os.environ:
                self._sigterm_due = time.monotonic() + _SIGTERM_SECONDS
            elif number == TERMINATE:
                self.end.setdefault("stopped_by", "signal")
                self._terminate()
            elif number == KILL_FOR_MEMORY:
                self.end["stopped_by"] = "memory"
                self._kill_within(0)

    def _await_sigterm(self) -> None:
        until = time.monotonic() + ORPHAN_SECONDS
        while not self._is_terminated and (seconds := until - time.monotonic()) > 0:
            if select.select([self._signals], [], [], seconds)[0]:
                self._obey_signals()

    def _obey_worker(self) -> None:
        order, _ = self._worker.hear()
        if order.get("op") == "ask":
            self._worker.tell("state", **(self._relay.state() if self._relay else {}))
        elif order:
            if order["seconds"]:
                self._terminate()
            elif "status" not in self.end:
                self.end.setdefault("stopped_by", "order")
            self._kill_within(order["seconds"])
        else:
            self._await_sigterm()
            if os.path.exists(self._sign_of_job_end):  # Flux can kill the node before it tells us
                self._terminate()
            self._kill_within(SIGNALLED_SECONDS if self._is_terminated else 0)

    def _measure(self, period: float) -> float:
        """Returns when to do it again."""
        began, family = time.thread_time(), self._family()
        used = memory(family, is_exact=len(family) > 1)
        if abs(used - self._told_memory) > self._told_memory / 100:
            self._told_memory = used
            self._worker.tell("memory", used=used)
        return time.monotonic() + max(period, 20 * (time.thread_time() - began))

    def _wait(self, until: float) -> None:
        sources: list[Any] = [self._signals, *(self._relay.sockets if self._relay else ())]
        sources += self._reader.pipes if self._worker.is_gone else [self._worker.connection]
        seconds = max(0.002, min(until, self._kill_at) - time.monotonic())
        for source in select.select(sources, [], [], seconds)[0]:
            if source is self._worker.connection:
                self._obey_worker()
            elif source in self._reader.pipes:
                self._reader.discard(source)
            elif isinstance(source, int):
                if select.select([source], [], [], 0)[0]:
                    self._obey_signals()
            elif self._relay:
                self._relay.pass_on(source)
        if self._relay and (self._relay.has_aborted or self._relay.has_spawned):
            self._kill_within(_ABORT_SECONDS)
        if time.monotonic() >= self._kill_at:
            unlink_shared_memory(self._family())
            send_signal(self._family(), signal.SIGKILL)

    def _await_launcher(self) -> None:
        """Under PMIx, a rank that has aborted with code 0 is told apart only by our own end."""
        earliest = time.monotonic() + _SIGCONT_SECONDS
        while time.monotonic() < (until := max(earliest, self._sigterm_due)):
            if "stopped_by" in self.end or self._kill_at < _NEVER:
                return
            self._wait(until)

    def follow(self, period: float) -> bool:
        """Returns whether it has left children behind."""
        measure_at = time.monotonic() + min(period, 0.1)
        while self._has_children() and "status" not in self.end:
            if time.monotonic() >= measure_at:
                measure_at = self._measure(period)
            self._wait(measure_at)
        if self._relay:
            self.end.update(self._relay.state())
        elif "PMIX_RANK" in os.environ and not self.end["status"]:
            self._await_launcher()
        has_failed = self.end["status"] or self.end.get("is_in_mpi")
        if has_failed and not self._is_terminated:
            self._kill_within(_LAST_SECONDS)
        # After a success they may stay, as one may still be writing a result.
        is_ending = self._kill_at < _NEVER or self._is_terminated
        leave_at = time.monotonic() + (SIGNALLED_SECONDS if is_ending else _LAST_SECONDS)
        while (are_left := self._has_children()) and time.monotonic() < leave_at:
            self._wait(leave_at)
        return are_left


def _listen_to_signals() -> int:
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write)
    heeded = signal.SIGCHLD, signal.SIGCONT, signal.SIGTERM, TERMINATE, KILL_FOR_MEMORY
    for number in (*heeded, *_PASSING):
        if number not in _PASSING or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # its launcher has it blocked
    return read


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _serve(worker: Worker, signals: int, relay: PmiRelay | None) -> bool:
    """One order. Returns whether another may follow."""
    order, files = worker.hear()
    if order.get("op") != "run":
        return bool(order)  # it was for a rank that had just ended
    while select.select([signals], [], [], 0)[0]:
        os.read(signals, 1024)
    try:
        pid = _spawn_bound(order, files, relay)
        reader = SpareReader(files[:2])
    except OSError as error:
        os.write(files[1], os.fsencode(f"{order['argv'][0]} cannot be started: {error}\n"))
        worker.tell("ended", status=127)
        return True
    finally:
        for file in files:
            os.close(file)
    if relay:
        relay.ranks_end.close()
    worker.tell("started", pid=pid)
    rank = Rank(worker, signals, pid, relay, reader, order["sign_of_job_end"])
    is_last = rank.follow(order["period"]) or rank.end.get("stopped_by") == "signal"
    reader.close()
    worker.tell("ended", is_last=is_last, **rank.end)
    return not is_last


def _connect(places: list[str]) -> Worker:
    """`places` are pairs of a worker's socket and its ranks."""
    rank = next(os.environ[name] for name in _OF_RANK if name in os.environ)
    path = next(places[k - 1] for k in range(1, len(places), 2) if rank in places[k].split(","))
    worker = Worker(socket.socket(socket.AF_UNIX))
    worker.connection.connect(path)
    server = next((v for name, v in os.environ.items() if name.startswith("PMIX_SERVER_URI")), "")
    worker.tell("hello", rank=int(rank), pid=os.getpid(), pmix_server=server)
    return worker


def main(arguments: list[str]) -> None:
    signals, relay = _listen_to_signals(), None
    _adopt_orphans()
    if len(arguments) == 1:
        worker = Worker(socket.socket(fileno=int(arguments[0])))
        worker.connection.set_inheritable(False)
        os.setpgid(0, 0)  # or a script's `kill 0` would end the workers
    else:
        worker = _connect(arguments)
        relay = PmiRelay() if "PMI_FD" in os.environ else None
    while _serve(worker, signals, relay):
        pass


if __name__ == "__main__":
    main(sys.argv[1:])
