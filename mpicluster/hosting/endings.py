"""The one definition of how ranks end: a task has succeeded only if each has ended well."""

import signal
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL)


class RankEnd(Struct):
    """What its wrapper has told."""

    rank: int = 0
    #: As `subprocess` has it: negative for a signal.
    status: int = -signal.SIGKILL
    #: By our order, a SIGTERM from outside, the node's lack of memory, or its wrapper's loss.
    stopped_by: Literal["order", "signal", "memory", "loss"] | None = None
    #: It has called MPI_Init; and not MPI_Finalize. Only known of MPICH's kind of MPI.
    has_joined: bool = False
    is_in_mpi: bool = False
    has_aborted: bool = False
    abort_code: int | None = None
    has_spawned: bool = False
    cpu_seconds: float = 0
    peak_memory: int = 0
    #: Its wrapper takes no further order.
    is_last: bool = True

    @property
    def is_good(self) -> bool:
        return not (self.status or self.stopped_by or self.is_in_mpi or self.has_aborted)


class LauncherEnd(NamedTuple):
    status: int
    said: str
    was_stopped: bool = False


class Ending(NamedTuple):
    #: Zero only for a success.
    status: int
    #: What happened, to follow the name of the program or function.
    words: str = ""
    #: They were killed from outside, which may be the start of their job's end.
    is_from_outside: bool = False
    #: It explains the end better than the ranks do.
    launcher_said: str = ""


def _by_status(who: str, status: int) -> Ending:
    if status >= 0:
        return Ending(status, f"{who} exited with status {status}")
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    words = f"{who} was killed by {name} ({signal.strsignal(-status)})"
    return Ending(status, words, is_from_outside=-status in (signal.SIGTERM, signal.SIGKILL))


def _by_own_fault(who: str, end: RankEnd) -> Ending:
    if end.has_spawned:
        return Ending(1, f"{who} called MPI_Comm_spawn, but a task has only the ranks it asks for")
    if end.has_aborted:
        code = end.status if end.abort_code is None else end.abort_code
        words = (
            f"{who} called MPI_Abort with code {code}" if code > 0 else f"{who} called MPI_Abort"
        )
        return Ending(max(0, code) % 256 or 1, words)
    if end.status:
        return _by_status(who, end.status)
    return Ending(1, f"{who} exited without calling MPI_Finalize")


def judge(
    ends: Sequence[RankEnd], ranks: int, launcher: LauncherEnd | None, is_deserted: bool = False
) -> Ending:
    """Say how the task ended. `ends` are in order; `is_deserted`: some hung in MPI after one."""

    def who(end: RankEnd) -> str:
        return f"rank {end.rank}" if ranks > 1 else "it"

    own = [end for end in ends if not end.stopped_by]
    # A rank that misses one that has crashed can fail so fast that it is heard of first.
    faults = sorted((e for e in own if not e.is_good), key=lambda e: e.status not in _CRASHES)
    if faults:
        return _by_own_fault(who(faults[0]), faults[0])
    status = launcher.status if launcher and not launcher.was_stopped else 0
    if own and is_deserted:
        return Ending(1, f"{who(own[0])} exited without calling MPI_Finalize")
    if launcher and status:
        if status < 0 or len(ends) < ranks:
            ending = _by_status("the launcher", status)._replace(is_from_outside=True)
        elif own:
            ending = Ending(1, f"{who(own[0])} exited without calling MPI_Finalize")
        else:
            words = f"the launcher ended the ranks, as after MPI_Abort with code {status}"
            ending = Ending(status, words, is_from_outside=status > 128)
        return ending._replace(launcher_said=launcher.said)
    said = launcher.said if launcher else ""
    for end in ends:
        if end.stopped_by == "signal":
            words = f"{who(end)} was ended by SIGTERM, as after MPI_Abort or at a job's end"
            return Ending(-signal.SIGTERM, words, is_from_outside=True, launcher_said=said)
        if end.stopped_by in ("memory", "loss"):
            return _by_status(who(end), -signal.SIGKILL)._replace(launcher_said=said)
    if len(own) < ranks:
        return Ending(1, "the launcher exited before its ranks had ended", launcher_said=said)
    return Ending(0)
