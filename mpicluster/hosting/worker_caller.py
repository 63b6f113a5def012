"""A cluster's worker as the caller for its tasks: it gets their room from the head."""

import asyncio
import os
import re
import time
from collections import deque
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from ..base import records
from ..base.records import Fields
from ..engine.reserving_worker import ReservingWorker
from ..errors import ClusterError, Interrupted, InvalidRequest
from ..net.messages import TASK_NOTE, TaskNote
from ..net.needs import Shape
from ..net.reservation_messages import (
    OPERATION,
    Answer,
    Ask,
    Assignment,
    Drop,
    Release,
    Revoke,
    ToHead,
    ToWorker,
    Used,
)
from ..store.task_log import OUTPUT
from .caller import Caller, LimitPassed, OutOfMemory, Unlaunched, Work
from .host import Host, Unreachable
from .output import OutputFile

T = TypeVar("T")
#: If a worker cannot be reached, the head has so long to say that it is lost.
_LOSS_SECONDS = 60.0


def _is_for(assigned: Shape, asked: Shape) -> bool:
    """Return whether the shapes agree. The head may have chosen later rungs of the ladders."""
    memory = asked.memory[len(asked.memory) - len(assigned.memory) :]
    timeout = asked.timeout[len(asked.timeout) - len(assigned.timeout) :]
    return assigned == replace(asked, memory=memory, timeout=timeout)


class WorkerCaller(Caller):
    def __init__(self, worker: ReservingWorker, host: Host) -> None:
        super().__init__(asyncio.get_running_loop(), host)
        self._worker = worker
        self._inboxes: dict[str, asyncio.Queue[Assignment | Revoke]] = {}
        self._spent: deque[str] = deque(maxlen=1000)
        worker.hear_from_head({OPERATION: self._hear})

    # The task's record

    def calling_task(self) -> Any:
        return self._worker.key_of_this_thread()

    def note(self, key: Any, **facts: Any) -> None:
        if key is not None:
            self._worker.tell_head(TASK_NOTE, note=records.plain(TaskNote(key, **facts)))

    def log_of(self, key: Any) -> OutputFile:
        """Return the file for the task's output. All calls of one attempt share it."""
        folder, execution = self.host.site.job_folder, self._worker.execution(key)
        assert folder
        name = re.sub(r"[^\w.-]+", "_", str(key or "task"), flags=re.ASCII)[:60].strip("._")
        path = folder / OUTPUT / f"{name}.{execution.name}.log"

        def tell(made: Path) -> None:
            self.note(key, log=str(made.relative_to(folder.parent)))

        return OutputFile(path, on_made=tell)

    def learn(self, key: Any, kind: str, shape: Shape, peak_memory: int, seconds: float) -> None:
        used = Used(key, kind, shape, peak_memory=peak_memory, seconds=seconds)
        self._worker.tell_head(OPERATION, message=records.plain(used))

    # With the head

    async def _ask_head(self, message: ToHead) -> Answer:
        reply = await self._worker.call_head(OPERATION, message=records.plain(message))
        return records.check(reply, Answer, "The head's answer")

    def _hear(self, message: Fields) -> None:
        said: ToWorker = records.check(message, ToWorker, "The head's message")
        if isinstance(said, Drop):
            self.host.drop(said.reservation)
        elif inbox := self._inboxes.get(said.reservation):
            inbox.put_nowait(said)
            if isinstance(said, Revoke):
                del self._inboxes[said.reservation]
        else:  # its task has not come to the call, or is past it
            self._spent.append(said.reservation)
            self.host.spawn(self._ask_head(Release(said.reservation)))

    def _assigned_beforehand(self, key: Any, shape: Shape) -> Assignment | None:
        admission = self._worker.admission(key) or None
        given: Assignment | None = records.check(admission, Assignment | None, "The head's message")
        if given and _is_for(given.shape, shape) and given.reservation not in self._spent:
            return given
        return None

    async def _with_room(self, shape: Shape, kind: str, key: Any, work: Work[T]) -> T:
        given, execution = self._assigned_beforehand(key, shape), self._worker.execution(key)
        release = Release(given.reservation if given else os.urandom(8).hex())
        inbox = self._inboxes[release.reservation] = asyncio.Queue()
        has_succeeded, began = False, time.monotonic()
        with self._worker.calling(key):
            try:
                assignment = given or await self._await_room(release.reservation, shape, kind, key)
                execution.has_called, began = True, time.monotonic()
                result = await self._unless_revoked(key, work(assignment), inbox)
                has_succeeded = True
                return result
            except LimitPassed as passed:
                if passed.next_shape is None:
                    raise
                self.note(key, cut_short_by=passed.words)
                execution.begin_again(time.monotonic() - began)
                release.passed = passed.limit
                if not given:  # else the head places its task anew, perhaps in another job
                    raise
            except OutOfMemory as error:
                release.out_of_memory = error.args[0]
            except Unlaunched as error:
                release.unlaunched = str(error)
            finally:
                self._spent.append(release.reservation)
                was_revoked = not self._inboxes.pop(release.reservation, None)
                if not (given and has_succeeded) or was_revoked:  # else the task's end says it
                    answer = await self._ask_head(release)
        self._raise(key, Revoke(release.reservation, answer.error))

    async def _await_room(self, reservation: str, shape: Shape, kind: str, key: Any) -> Assignment:
        inbox, worker = self._inboxes[reservation], self._worker
        has_called = worker.execution(key).has_called
        with worker.waiting(key):
            await self._ask_head(
                Ask(
                    reservation,
                    shape,
                    worker=worker.address,
                    key=key,
                    kind=kind,
                    has_called=has_called,
                )
            )
            said = await inbox.get()
        if isinstance(said, Revoke):
            self._raise(key, said)
        return said

    async def _unless_revoked(self, key: Any, work: Awaitable[T], inbox: "asyncio.Queue[Any]") -> T:
        working, revoked = asyncio.ensure_future(work), asyncio.ensure_future(inbox.get())
        try:
            await asyncio.wait([working, revoked], return_when=asyncio.FIRST_COMPLETED)
            if not revoked.done():
                return working.result()
        except Unreachable as error:
            await asyncio.wait([revoked], timeout=_LOSS_SECONDS)
            if not revoked.done():
                raise ClusterError(f"A worker of this task cannot be reached: {error}") from None
        finally:
            revoked.cancel()
            if not working.done():
                working.cancel()
                await asyncio.gather(working, return_exceptions=True)
        self._raise(key, revoked.result())

    def _raise(self, key: Any, revoke: Revoke) -> NoReturn:
        if revoke.error is None:
            self._worker.execution(key).must_run_again = True
            raise Interrupted
        if revoke.error_type == "InvalidRequest":
            raise InvalidRequest(revoke.error)
        raise ClusterError(revoke.error)
