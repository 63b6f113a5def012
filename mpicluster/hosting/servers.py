"""A world whose ranks serve calls of functions, and stay warm between them."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from ..base import frozen_modules
from ..checkpoints import installation
from ..net.needs import Shape
from ..net.reservation_messages import Part, Seat
from . import channel
from .function_messages import Reply, Setting
from .programs import Program
from .site import Site
from .worlds import World


class Call(NamedTuple):
    #: Pickled, so that only the ranks import what it needs.
    function: bytes
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class RankGone(Exception):
    """A rank no longer answers. Its wrapper knows why."""


class Servers(World):
    def __init__(
        self, site: Site, shape: Shape, part: Part, program: Program, on_change: Callable[[], None]
    ) -> None:
        super().__init__(site, shape, part, program, on_change)
        self._threads = ThreadPoolExecutor(len(part.seats), "mpicluster-rank")
        self._is_spoiled = self._is_ready = False
        #: Of the user's modules, as its ranks have imported them.
        self._module_stamps: dict[str, int | None] = {}
        #: The last function, and what the ranks held after its first call and after its last.
        self._kind, self._first_held, self._held = program.kind, 0, 0

    def is_fit_for(self, kind: str, memory: float) -> bool:
        """What earlier calls have left in its memory must not be what makes this one too large."""
        if self._is_spoiled or any(rank.end.done() for rank in self.ranks.values()):
            return False
        has_grown = kind != self._kind or self._held - self._first_held > memory / 10
        if has_grown and self._held > memory / 4:
            return False
        return not installation.edited(self._module_stamps)

    def _receive(self, rank: int) -> channel.Frames:
        connection = self.ranks[rank].channel
        assert connection
        try:
            return channel.receive(connection)
        except (EOFError, OSError):
            raise RankGone from None

    async def await_ready(self) -> None:
        """Wait until all ranks have said that MPI has started."""
        if not self._is_ready:
            await self.has_all_ranks.wait()
            run = asyncio.get_running_loop().run_in_executor
            await asyncio.gather(*(run(self._threads, self._receive, rank) for rank in self.ranks))
            self._is_ready = True

    def _exchange(self, seat: Seat, call: Call, *arguments: channel.Frames) -> Reply:
        connection = self.ranks[seat.rank].channel
        assert connection
        cpus = self._site.cpus_of(seat.cores)
        setting = Setting(sys.path, os.getcwd(), cpus, call.function, frozen_modules.in_use)
        with suppress(OSError):  # which receiving meets too
            channel.send(connection, channel.dump(setting), *arguments)
        reply: Reply = channel.load(self._receive(seat.rank))
        return reply

    async def call(self, kind: str, call: Call, blocks: Mapping[int, Any]) -> dict[int, Reply]:
        """Returns as soon as one rank has raised, since the others may be waiting for it."""
        run, seats = asyncio.get_running_loop().run_in_executor, self.part.seats
        shared = None
        if len(seats) > 1:
            shared = await run(self._threads, channel.dump, (call.args, call.kwargs))

        def exchange(seat: Seat) -> tuple[int, Reply]:
            arguments = shared or channel.dump((call.args, call.kwargs))
            own = channel.dump([blocks[seat.rank]] if blocks else [])
            return seat.rank, self._exchange(seat, call, arguments, own)

        replies: dict[int, Reply] = {}
        pending = [run(self._threads, exchange, seat) for seat in seats]
        try:
            in_turn = asyncio.as_completed(pending) if len(pending) > 1 else pending
            for coming in in_turn:
                rank, replies[rank] = await coming
                if replies[rank].error:
                    break
        finally:
            for future in pending:
                future.cancel()
        if self.folder:  # MPICH's MPI_Abort only tells the launcher, and returns
            states = await asyncio.gather(*(rank.state() for rank in self.ranks.values()))
            if any(state.has_aborted for state in states):
                raise RankGone
        self._note(kind, list(replies.values()))
        return replies

    def _note(self, kind: str, replies: Sequence[Reply]) -> None:
        self._held = sum(reply.memory for reply in replies)
        if kind != self._kind or not self._first_held:
            self._kind, self._first_held = kind, self._held
        for reply in replies:
            self._module_stamps |= reply.module_stamps
            self._is_spoiled |= reply.is_spoiled

    def is_alive(self) -> bool:
        """Return whether all ranks live. An idle one says nothing, so any news is its end."""
        for rank in self.ranks.values():
            with suppress(BlockingIOError):
                with suppress(ConnectionError):
                    assert rank.channel
                    rank.channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                return False
        return True

    async def end(self, *, patience: float = 0, saving: float = 0) -> None:
        self._threads.shutdown(wait=False)
        await super().end(patience=patience, saving=saving)
