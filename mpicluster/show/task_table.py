"""The records of tasks as a table, as JSON and as CSV."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache

from ..base.call_text import one_line
from ..jobs.snapshot import Info
from ..jobs.task_records import History, TaskRecord
from ..store.task_log import AttemptState, TaskNeeds
from . import display, terminal

TITLES = ("CALL", "STATE", "TRY", "JOB", "NODE", "START", "TIME", "CPU", "MEMORY", "KEY", "ERROR")
NUMBERS = ("TRY", "TIME", "CPU", "MEMORY")
#: A name and the start of a hash, as in `member-8aa786f5`.
_KEY_START = re.compile(r".*?-[0-9a-f]{8}")
#: How a cell starts that a spreadsheet takes for a formula.
_FORMULA = re.compile(r'[ "]*[=+\-@]')


def seconds_so_far(record: TaskRecord) -> float | None:
    """Return the time of an attempt, also of one that is still running."""
    if record.state is AttemptState.RUNNING and record.start:
        return max(0.0, datetime.now().timestamp() - record.start.timestamp())
    return record.seconds


def short_keys(records: Iterable[TaskRecord]) -> dict[str, str]:
    """Return for each key its start, if no other has the same, and else all of it."""
    starts = {}
    for record in records:
        match = _KEY_START.match(record.key)
        starts[record.key] = match[0] if match else record.key
    uses = Counter(starts.values())
    return {key: start if uses[start] == 1 else key for key, start in starts.items()}


def cells(record: TaskRecord, key: str) -> tuple[str, ...]:
    """Return one cell for each of TITLES."""
    return (
        record.call,
        record.state,
        str(record.attempt),
        record.job or "",
        record.node or "",
        display.date_and_time(record.start),
        display.duration(seconds_so_far(record)),
        display.duration(record.cpu_seconds),
        display.memory_use(record.peak_memory, record.needs.memory if record.needs else None),
        key,
        record.error or "",
    )


def as_table(records: Sequence[TaskRecord], keys: dict[str, str]) -> str:
    """`keys` says how each key is shown."""
    rows = [cells(record, keys[record.key]) for record in records]
    return "\n".join(terminal.aligned(TITLES, rows, to_the_right=NUMBERS))


def as_json(records: Iterable[TaskRecord]) -> str:
    """Return an array, with an object on each line."""
    encode = json.JSONEncoder(check_circular=False).encode
    needs_as_fields = cache(TaskNeeds._asdict)
    lines = []
    for record in records:
        fields = record._asdict()
        if record.start:
            fields["start"] = record.start.isoformat(timespec="milliseconds")
        if record.needs:
            fields["needs"] = needs_as_fields(record.needs)
        if record.log:
            fields["log"] = str(record.log)
        lines.append(encode(fields))
    if not lines:
        return "[]"
    return "[\n" + ",\n".join(lines) + "\n]"


def _csv_text(value: object) -> str:
    """Return it with an apostrophe before each formula, which makes a spreadsheet show it."""
    if value is None:
        return ""
    text = one_line(str(value))
    if ";" in text:  # in many languages, a spreadsheet starts a new cell there
        return ";".join(map(_csv_text, text.split(";")))
    return f"'{text}" if _FORMULA.match(text) else text


def as_csv(records: Iterable[TaskRecord]) -> str:
    repeated_text = cache(_csv_text)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(TaskRecord._fields)
    for record in records:
        row = (
            _csv_text(record.key),
            _csv_text(record.call),
            record.state,
            record.attempt,
            repeated_text(record.job),
            repeated_text(record.node),
            record.start.isoformat(timespec="milliseconds") if record.start else None,
            record.seconds,
            record.cpu_seconds,
            record.peak_memory,
            repeated_text(record.needs),
            _csv_text(record.error),
            _csv_text(record.log),
        )
        writer.writerow(row)
    return text.getvalue().removesuffix("\n")


def gaps(history: History, info: Info) -> list[str]:
    """Return a sentence for each way in which the records are not the whole story."""
    sentences = []
    if counted := sum(total.tasks for total in history.beyond_cap.values()):
        sentences.append(
            f"The record reached its cap, so it only counts {display.amount(counted, 'more task')} "
            "that succeeded quickly."
        )
    if history.lost:
        sentences.append(
            f"The record lacks {display.amount(history.lost, 'event')} that could not be "
            "written, as on a full disk."
        )
    has_run_tasks = info.tasks.done or info.tasks.failed or info.failed_tasks
    if has_run_tasks and not (history.records or history.pieces or sentences):
        sentences.append("No record of its tasks was stored. Releases before 0.2 kept none.")
    return sentences
