"""Connects the checkpointed calls on a worker with the head."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from dask.typing import Key

from ..base import records
from ..checkpoints.outcomes import END_TURN, TAKE_TURN, TELL, Outcome
from ..net.messages import TASK_NOTE, TaskNote
from .reserving_worker import ReservingWorker


class CheckpointLink:
    def __init__(self, worker: ReservingWorker) -> None:
        self._worker, self._loop = worker, asyncio.get_running_loop()

    def _send(self, operation: str, **fields: object) -> None:
        self._loop.call_soon_threadsafe(partial(self._worker.tell_head, operation, **fields))

    def tell(self, outcome: Outcome) -> None:
        self._send(TELL, outcome=records.plain(outcome))

    def note_reuse(self) -> None:
        if (key := self._worker.key_of_this_thread()) is not None:
            self._send(TASK_NOTE, note=records.plain(TaskNote(key, is_reused=True)))

    @contextmanager
    def turn(self, call: str) -> Iterator[None]:
        """Two runs of one call would write the same files. Only a task's own thread can wait."""
        if (key := self._worker.key_of_this_thread()) is None:
            yield
            return
        call = ascii(call)  # a path need not be UTF-8
        asyncio.run_coroutine_threadsafe(self._take_turn(call, key), self._loop).result()
        try:
            yield
        finally:
            self._send(END_TURN, call=call)

    async def _take_turn(self, call: str, key: Key) -> None:
        worker = self._worker
        ask = partial(worker.call_head, TAKE_TURN)
        if await ask(call=call, worker=worker.address, wait=False) is not False:
            return
        with worker.calling(key), worker.waiting(key):  # the first run may need this core
            await ask(call=call, worker=worker.address, wait=True)
