"""`mpicluster logs`, of jobs and of a task."""

import subprocess
import sys

import pytest
import tasks
from distributed import Client
from task_events import attempt

from benchmarks.stored_clusters import StoredCluster
from mpicluster.cli import task_logs
from mpicluster.store import task_log
from mpicluster.store.task_log import GivenUp, Summed

MEMBERS = [
    attempt("member(1)", "failed", key="member-aa11", traceback="first\n"),
    attempt("member(2)", "failed", key="member-aa1122", traceback="second\n"),
    attempt("fit(<ndarray>)", key="fit-01"),
    attempt("fit(<ndarray>)", key="fit-02"),
]


def test_jobs_are_printed_in_their_order(no_site, command):
    cluster = StoredCluster(resubmit=1, head="job")
    for number, head in [(0, 0), (1, 1), (2, 0), (3, 1)]:
        cluster.add_job(number, head=head, start=0, seconds=1).log.write_text(f"of {number}")
    assert command("logs").stdout.splitlines()[1::2] == ["of 0", "of 2", "of 1", "of 3"]


@pytest.mark.parametrize(
    ("word", "traceback"),
    [("member-aa11", "first\n"), ("member-aa112", "second\n"), ("member(2)", "second\n")],
)
def test_a_task_is_found_by_its_key_a_start_of_that_or_its_call(store, command, word, traceback):
    store(*MEMBERS)
    assert command("logs", "--task", word).stdout == traceback


@pytest.mark.parametrize(
    ("word", "keys"),
    [("member-a", ["member-aa11", "member-aa1122"]), ("fit(<ndarray>)", ["fit-01", "fit-02"])],
)
def test_an_ambiguous_word_gets_the_keys_that_it_fits(store, command, word, keys):
    store(*MEMBERS)
    title, _, *rows = command("logs", "--task", word, status=1).stderr.splitlines()
    assert "fits 2 tasks" in title
    assert [row.split()[0] for row in rows] == keys


@pytest.mark.parametrize("flags", [[], ["--follow"]])
def test_an_unknown_word_gets_the_nearest_and_what_the_record_lacks(store, command, flags):
    store(*MEMBERS, Summed(beyond_cap={"member": (7, 1)}))
    error = command("logs", "--task", "membre(2)", *flags, status=1).stderr
    assert "No task has the call 'membre(2)'" in error and "only counts 7 more tasks" in error
    assert "member-aa1122" in error and "fit-01" not in error


def test_an_empty_word_is_refused(command):
    assert "it is empty" in command("logs", "--task", "", status=2).stderr


def test_each_attempts_output_is_printed_and_then_the_traceback(store, command):
    cluster = store(
        attempt("fit()", "cut short", log="1.log", error="it passed its memory of 4G"),
        attempt("fit()", "failed", log="2.log", error="OSError", traceback="Traceback\nOSError\n"),
    )
    (cluster.record.folder / "1.log").write_text("one\n")
    (cluster.record.folder / "2.log").write_text("two")
    done = command("logs", "--task", "fit()")
    assert done.stdout == "one\ntwo\nTraceback\nOSError\n"
    assert done.stderr.splitlines() == [
        "==> fit(), attempt 1, job 4711 on node1, 2026-03-09 18:21:40 <==",
        "==> cut short after 1:00: it passed its memory of 4G <==",
        "==> fit(), attempt 2, job 4711 on node1, 2026-03-09 18:21:40 <==",
        "==> failed after 1:00: OSError <==",
    ]


def test_a_call_stays_one_task_when_the_script_starts_again(no_site, command):
    cluster = StoredCluster(resubmit=1)
    for head, state in enumerate(["running", "done"]):
        cluster.add_job(head, head=head, start=0, seconds=1)
        cluster.add_events([attempt("member(3)", state, key=f"member-{head}", job=head)], head)
    told = command("logs", "--task", "member(3)").stderr
    assert "cut short: job 4711" in told and "attempt 2, job 4712" in told


def test_output_that_was_deleted_is_named(store, command):
    store(attempt("fit()", log="gone.log"))
    assert "Its output is gone from" in command("logs", "--task", "fit()").stderr


class Story:
    """A running cluster, in which one step happens at each pause of a command that follows it."""

    def __init__(self, system, command, monkeypatch):
        self._system, self._command, self._steps = system, command, []
        self.folder = system.cluster()._record.folder
        system.start("1")
        self._writer = task_log.Writer(system.jobs["1"].folder)
        monkeypatch.setattr(task_logs, "time", self)

    def sleep(self, seconds):
        assert self._steps, "it goes on following"
        self._system.clock.sleep(100)
        self._steps.pop(0)()

    def follow(self, word, *steps, status=0):
        self._steps = list(steps)
        done = self._command("logs", "--task", word, "--follow", status=status)
        assert self._steps == [], "it has stopped following"
        return done

    def notes(self, *events):
        return lambda: self._writer.append(events)

    def writes(self, name, text):
        return lambda: tasks.note(self.folder / name, text)

    def is_cancelled(self):
        self._system.cancel("1")


@pytest.fixture
def story(in_memory, command, monkeypatch):
    return Story(in_memory, command, monkeypatch)


def test_follow_waits_for_the_start_and_goes_through_attempts_to_the_end(story):
    done = story.follow(
        "fit(7)",
        story.notes(attempt("fit(8)")),
        story.notes(attempt("fit(7)", "running")),
        story.writes("1.log", "one"),
        story.notes(attempt("fit(7)", "running", log="1.log")),
        story.writes("1.log", "two"),
        story.notes(attempt("fit(7)", "cut short", log="1.log")),
        story.writes("2.log", "three"),
        story.notes(attempt("fit(7)", log="2.log")),
    )
    assert done.stdout == "one\ntwo\nthree\n"
    assert "Waiting for a task 'fit(7)'" in done.stderr


def test_follow_goes_on_after_a_failure_only_if_a_retry_is_to_come(story):
    retried = attempt("f()", "failed", traceback="first", runs_again=True)
    last = attempt("f()", "failed", traceback="second")
    assert story.follow("f()", story.notes(retried), story.notes(last)).stdout == "first\nsecond\n"


def test_follow_ends_when_the_head_gives_a_task_up(story):
    given_up = GivenUp("f()", "f()", "f", "no attempt is left")
    done = story.follow("f()", story.notes(attempt("f()", "cut short")), story.notes(given_up))
    assert "failed after 1:00: no attempt is left" in done.stderr


def test_follow_ends_with_the_cluster(story):
    done = story.follow("f()", story.notes(attempt("f()", "running")), story.is_cancelled)
    assert "cut short: job 1 was cancelled" in done.stderr


def test_follow_fails_if_the_task_never_starts(story):
    assert "No task has the call" in story.follow("f()", story.is_cancelled, status=1).stderr


def test_follow_keeps_to_its_task_when_another_key_starts_alike(story):
    first, second = attempt("f(1)", "running"), attempt("f(2)")
    steps = story.notes(first), story.notes(second), story.notes(attempt("f(1)"))
    assert "f(2)" not in story.follow("f", *steps).stderr


def test_each_event_is_read_once_and_only_when_it_is_whole(folder):
    task_log.Writer(folder).append([attempt("f(1)"), attempt("f(2)")])
    path, reader = folder / task_log.EVENTS, task_log.Reader(folder)
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    assert [event.call for event in reader.new_events()] == ["f(1)"]
    path.write_bytes(whole)
    assert [event.call for event in reader.new_events()] == ["f(2)"]


def test_a_real_task_is_followed_to_its_traceback(local):
    def member(number):
        tasks.wait_for("go")
        return 1 / number

    future = Client(local.start()).submit(member, 0)
    words = [sys.executable, "-m", "mpicluster", "logs", "--task", "member(0)", "--follow"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as logs:
        try:
            assert any("member(0), attempt 1" in line for line in logs.stderr)
        finally:
            tasks.note("go")
        assert logs.stdout.read().endswith("ZeroDivisionError: division by zero\n")
    assert (logs.returncode, type(future.exception())) == (0, ZeroDivisionError)
