"""`mpicluster tasks`."""

import csv
import json
import os
import subprocess
import sys

from support import python
from task_events import attempt

from mpicluster.base.units import GIB
from mpicluster.jobs.task_records import TaskRecord
from mpicluster.store.task_log import Summed, TaskNeeds

FIT = attempt(
    "fit(7)",
    key="fit-8aa786f5c0ffee00",
    needs=TaskNeeds(cores=8, memory=4 * GIB),
    cpu_seconds=400.5,
    peak_memory=3 * GIB,
    log="output/fit.log",
)
BAD = attempt("fit(8)", "failed", key="fit-0123456789abcdef", seconds=0.25, error="KeyError: 8")


def test_the_table_has_a_row_for_each_attempt(store, command):
    store(attempt("fit(7)", "running", key=FIT.key), BAD, FIT)
    assert command("tasks").stdout.splitlines() == [
        "CALL    STATE   TRY  JOB   NODE   START                  TIME   CPU    MEMORY  KEY"
        "           ERROR",
        "fit(7)  done      1  4711  node1  2026-03-09 18:21:40    1:00  6:40  3G of 4G  "
        "fit-8aa786f5",
        "fit(8)  failed    1  4711  node1  2026-03-09 18:21:40  250 ms                  "
        "fit-01234567  KeyError: 8",
    ]


def test_keys_that_start_alike_are_shown_whole(store, command):
    store(
        attempt("f(0)", key="f-19d0c215-df71-0"), attempt("f(1)", "failed", key="f-19d0c215-df71-1")
    )
    assert "f-19d0c215-df71-1" in command("tasks", "--failed").stdout


def test_json_has_every_field_with_its_type(store, command):
    cluster = store(FIT)
    (fields,) = json.loads(command("tasks", "--json").stdout)
    assert list(fields) == list(TaskRecord._fields)
    assert (fields["start"], fields["error"]) == ("2026-03-09T18:21:40.000", None)
    assert (fields["needs"]["memory"], fields["peak_memory"]) == (4 * GIB, 3 * GIB)
    assert fields["log"] == str(cluster.record.folder / FIT.log)


def test_csv_has_every_field(store, command):
    store(FIT)
    (fields,) = csv.DictReader(command("tasks", "--csv").stdout.splitlines())
    assert list(fields) == list(TaskRecord._fields)
    assert (fields["cpu_seconds"], fields["needs"], fields["error"]) == ("400.5", "8 cores, 4G", "")


def test_failed_lists_only_failures_and_points_to_what_was_cut_short(store, command):
    store(FIT, BAD, attempt("fit(9)", "cut short"))
    done = command("tasks", "--failed", "--json")
    assert [fields["call"] for fields in json.loads(done.stdout)] == ["fit(8)"]
    assert "1 attempt cut short" in done.stderr


def test_what_has_no_record_is_told_beside_the_data(store, command):
    store(Summed(pieces={"sum": (5, 1)}, beyond_cap={"fit": (1200, 9)}, lost=3))
    done = command("tasks", "--json")
    assert json.loads(done.stdout) == []
    assert all(part in done.stderr for part in ("1,200 more tasks", "3 events", "5 pieces"))


def test_json_and_csv_exclude_each_other(command):
    assert "either --json or --csv" in command("tasks", "--json", "--csv", status=2).stderr


def test_a_locale_that_lacks_a_letter_still_gets_the_table(store):
    store(attempt("fit('a…z')"))
    words = [sys.executable, "-m", "mpicluster", "tasks"]
    output = subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert b"fit('a?z')" in output


def test_only_the_page_imports_what_is_slow(store):
    store(BAD)
    python("""
        import sys
        from mpicluster.cli import main
        for words in (["--help"], ["tasks"], ["logs", "--task", "fit"], ["report"]):
            main(words, standalone_mode=False)
            assert not {"jinja2", "dask", "distributed", "tornado"} & sys.modules.keys(), words
    """)
