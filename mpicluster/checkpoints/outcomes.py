"""Counts what became of checkpointed calls, and words it: once for each reason."""

import atexit
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, Protocol

from msgspec import Struct

from ..base.notices import logger

#: The attribute that marks a checkpointed function.
MARK = "_is_checkpointed"
#: The attribute with the function inside it, and a decorator that checkpoints another alike.
AGAIN = "_checkpoint_again"
#: The operations by which a worker tells the head, and takes and gives up a call's turn.
TELL, TAKE_TURN, END_TURN = "mpicluster-checkpoint", "mpicluster_turn", "mpicluster-turn-over"
#: Counts are told once no call has been under way for so long; a new reason at the latest after
#: so long.
QUIET_SECONDS, EARLY_SECONDS = 1.0, 30.0
#: Beyond so many reasons for one function, they are counted together.
_REASONS = 5
_OTHER_REASONS = "other files changed"
_REMARKS = 20


class Outcome(Struct, frozen=True):
    function: str
    kind: Literal["reused", "adopted", "stale", "unstored", "remark"]
    reason: str = ""
    #: Follows the reason in a notice.
    advice: str = ""


class Tally:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._totals: Counter[Outcome] = Counter()
        self._untold: Counter[Outcome] = Counter()
        #: Those since the last pause; and when each of them that is untold was first counted.
        self._lately: set[Outcome] = set()
        self._new_since: dict[Outcome, float] = {}
        self._remarks: set[Outcome] = set()

    def add(self, outcome: Outcome) -> None:
        if outcome.kind == "remark":
            if outcome not in self._remarks and len(self._remarks) < _REMARKS:
                self._remarks.add(outcome)
                self._announce(outcome.reason)
            return
        if outcome not in self._untold and outcome.reason and self._reasons(outcome) >= _REASONS:
            others = _OTHER_REASONS if outcome.kind == "stale" else "other errors"
            outcome = Outcome(outcome.function, outcome.kind, others)
        if outcome not in self._lately:
            self._lately.add(outcome)
            self._new_since[outcome] = time.monotonic()
        self._totals[outcome] += 1
        self._untold[outcome] += 1

    def _reasons(self, outcome: Outcome) -> int:
        if outcome in self._totals:
            return 0
        return sum(o.function == outcome.function and o.kind == outcome.kind for o in self._totals)

    def tell_all(self) -> None:
        self._lately.clear()
        for outcome in list(self._untold):
            self._tell(outcome, is_final=True)

    def tell_new(self) -> None:
        """What has not been told since the last pause."""
        for outcome in list(self._new_since):
            self._tell(outcome, is_final=True)

    def tell_overdue(self, are_more_to_come: Callable[[], object]) -> None:
        """Nobody should learn only after hours that a campaign is being computed again."""
        for outcome, since in list(self._new_since.items()):
            if time.monotonic() - since > EARLY_SECONDS:
                self._tell(outcome, is_final=not are_more_to_come())

    def _tell(self, outcome: Outcome, *, is_final: bool) -> None:
        text = _words(outcome, self._untold[outcome], "" if is_final else " so far")
        self._new_since.pop(outcome, None)
        if is_final:
            del self._untold[outcome]
        self._announce(f"{text}. {outcome.advice}" if outcome.advice else text)

    def lines(self) -> tuple[str, ...]:
        return tuple(_words(outcome, number) for outcome, number in self._totals.items())


def _words(outcome: Outcome, number: int, when: str = "") -> str:
    noun, verb = ("result", "is") if number == 1 else ("results", "are")
    what = {
        "reused": "reused",
        "adopted": "adopted from an earlier release",
        "stale": "computed again",
        "unstored": "not stored",
    }[outcome.kind]
    text = f"{number:,} {noun} of {outcome.function} {verb} {what}{when}"
    return f"{text}: {outcome.reason}" if outcome.reason else text


class Listener(Protocol):
    def tell(self, outcome: Outcome) -> None: ...

    def note_reuse(self) -> None:
        """The outermost checkpointed call of this thread has not been computed."""

    def turn(self, call: str) -> AbstractContextManager[None]:
        """Is held while a call is computed."""


class _ThisProcess:
    """Outside a cluster."""

    def __init__(self) -> None:
        self._tally, self._lock = Tally(_log), threading.Lock()
        self._computing, self._active_at = 0, 0.0
        self._teller: threading.Thread | None = None
        atexit.register(self.tell_all)

    def tell(self, outcome: Outcome) -> None:
        with self._lock:
            self._tally.add(outcome)
            self._active_at = time.monotonic()
            if outcome.kind == "unstored":
                self._tally.tell_new()
            if self._teller is None:
                self._teller = threading.Thread(target=self._tell_later, name="mpicluster")
                self._teller.daemon = True
                self._teller.start()

    def note_reuse(self) -> None:
        """Outside a cluster, tasks have no record."""

    @contextmanager
    def turn(self, call: str) -> Iterator[None]:
        with self._lock:
            self._computing += 1
        try:
            yield
        finally:
            with self._lock:
                self._computing -= 1
                self._active_at = time.monotonic()

    def tell_all(self) -> None:
        with self._lock:
            self._tally.tell_all()

    def _tell_later(self) -> None:
        while True:
            time.sleep(QUIET_SECONDS / 2)
            with self._lock:
                if not self._computing and time.monotonic() - self._active_at > QUIET_SECONDS:
                    self._tally.tell_all()
                    self._teller = None
                    return
                self._tally.tell_overdue(lambda: True)


def _log(text: str) -> None:
    (logger.info if text.endswith(" reused") else logger.warning)(text)


_listeners: dict[int, Listener] = {}


def listener() -> Listener:
    """A fork has its own."""
    return _listeners.get(os.getpid()) or _listeners.setdefault(os.getpid(), _ThisProcess())


def set_listener(new: Listener) -> None:
    _listeners[os.getpid()] = new
