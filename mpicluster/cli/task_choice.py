"""Finds the task that a user means by `--task KEY`."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from ..base.call_text import one_line
from ..errors import ClusterError
from ..jobs import snapshot, task_records
from ..jobs.task_records import History, TaskRecord
from ..jobs.tracker import Observation
from ..show import display, task_table, terminal

_CANDIDATES = 10
#: Comparing is slow, so only so many calls are searched for a typing error.
_COMPARED = 2000


class Found(NamedTuple):
    """One attempt of the chosen task."""

    record: TaskRecord
    traceback: str | None
    runs_again: bool


class TaskChoice:
    """A script that starts again may give a call a new key. That is still the task of this call."""

    def __init__(self, word: str) -> None:
        self._word = word
        self._reader = task_records.HistoryReader(self._may_be_meant)
        self._keys: set[str] = set()
        self._is_call = False

    def attempts(self, observation: Observation) -> list[Found]:
        """Return the task's attempts so far. Raises ClusterError if several tasks are meant."""
        history = self._reader.read(observation)
        if not self._keys:
            self._choose(history)
        elif self._is_call:
            self._follow_into_later_heads(history)
        every = map(Found, history.records, history.tracebacks, history.runs_again)
        return [found for found in every if found.record.key in self._keys]

    def _may_be_meant(self, key: str, call: str) -> bool:
        if key in self._keys or one_line(call) == self._word:
            return True
        return not self._keys and self._starts(key)

    def _starts(self, key: str) -> bool:
        return key.startswith(self._word) or one_line(key).startswith(self._word)

    def _choose(self, history: History) -> None:
        if any(record.key == self._word for record in history.records):
            self._keys = {self._word}
            return
        keys_by_head = self._keys_of_call(history)
        if keys_by_head:
            keys = {key for own in keys_by_head.values() for key in own}
            is_ambiguous = any(len(set(own)) > 1 for own in keys_by_head.values())
        else:
            keys = {record.key for record in history.records}
            is_ambiguous = len(keys) > 1
        if is_ambiguous:
            meant = [record for record in history.records if record.key in keys]
            title = f"{self._word!r} fits {len(keys):,} tasks. Name one by its key:"
            raise ClusterError("\n".join([title, *_listed(meant)]))
        self._keys, self._is_call = keys, bool(keys_by_head)

    def _keys_of_call(self, history: History) -> dict[int, list[str]]:
        """Return, for each head, the keys of the attempts whose call is the word."""
        keys: dict[int, list[str]] = {}
        for record, head in zip(history.records, history.heads, strict=True):
            if one_line(record.call) == self._word:
                keys.setdefault(head, []).append(record.key)
        return keys

    def _follow_into_later_heads(self, history: History) -> None:
        for keys in self._keys_of_call(history).values():
            if self._keys.isdisjoint(keys):
                self._keys.add(keys[0])

    def unknown(self, observation: Observation) -> ClusterError:
        """Return the error that says that no task fits, and which ones come closest."""
        history = task_records.HistoryReader().read(observation)
        info = snapshot.take(observation)
        started = "that has started " if display.is_live(info) else ""
        lines = [f"No task {started}has the call {self._word!r}, or a key that starts so."]
        lines += task_table.gaps(history, info)
        if nearest := _nearest(self._word, history.records):
            lines += ["The nearest are:", *_listed(nearest)]
        elif history.records:
            lines += ["These have a record:", *_listed(history.records)]
        return ClusterError("\n".join(lines))


def _nearest(word: str, records: Sequence[TaskRecord]) -> list[TaskRecord]:
    part = word.lower()
    containing = [r for r in records if part in r.call.lower() or part in r.key.lower()]
    if containing:
        return containing
    by_name = {record.call: record for record in records[:_COMPARED]}
    by_name |= {record.key: record for record in records[:_COMPARED]}
    return [by_name[name] for name in get_close_matches(word, by_name, n=5)]


def _listed(records: Sequence[TaskRecord]) -> list[str]:
    """Return a table of the first tasks, each as its last attempt stands."""
    latest = list({record.key: record for record in records}.values())
    rows = [
        (record.key, record.call, record.state, display.date_and_time(record.start))
        for record in latest[:_CANDIDATES]
    ]
    lines = terminal.aligned(("KEY", "CALL", "STATE", "START"), rows)
    if len(latest) > _CANDIDATES:
        lines.append(f"and {len(latest) - _CANDIDATES:,} more, which `mpicluster tasks` lists")
    return [f"  {line}" for line in lines]
