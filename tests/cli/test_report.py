"""`mpicluster report`, as text and as a page."""

from pathlib import Path

import pytest
from task_events import attempt

from benchmarks.stored_clusters import SUBMITTED, StoredCluster, campaign
from mpicluster.base.states import Cause, Verdict
from mpicluster.base.units import GIB
from mpicluster.show import timeline
from mpicluster.store.formats import GroupReport, TaskReport
from mpicluster.store.task_log import Summed, TaskNeeds

WALLTIME = Verdict(Cause.WALLTIME, "reached its walltime", ("slurm: TIMEOUT",), "Ask for longer.")


@pytest.fixture
def report(command):
    """The lines of the text, with single spaces."""
    return lambda: [" ".join(line.split()) for line in command("report").stdout.splitlines()]


@pytest.fixture
def page(command):
    def write():
        command("report", "--html", "report.html")
        return Path("report.html").read_text()

    return write


def test_a_failed_cluster_gets_its_cause_the_evidence_and_the_remedy(no_site, report):
    StoredCluster(name="era5").add_job(0, start=0, seconds=60, verdict=WALLTIME)
    lines = report()
    assert lines[:2] == ["era5: walltime: job 4711 reached its walltime", "slurm: TIMEOUT"]
    assert lines[-2:] == ["Next time:", "- Ask for longer."]


def test_a_continuation_is_queued_only_from_the_end_of_the_job_before(no_site, report):
    cluster = StoredCluster(resubmit=1, nworkers=2, memory="8G")
    cluster.add_job(0, start=90, seconds=3600, verdict=WALLTIME)
    cluster.add_job(1, head=1, start=90 + 3600 + 300, seconds=1800)
    assert [line for line in report() if line.startswith("471")] == [
        "4711 2 nodes 8G, 1:00:00 1:30 1:00:00 2.00 walltime",
        "4712 2 nodes 8G, 1:00:00 5:00 30:00 1.00 finished",
    ]


def test_a_queued_cluster_has_a_report_too(in_memory, report, page):
    in_memory.cluster(name="waits")
    assert report()[0] == "waits: queued"
    assert "Queued for" in page()


def test_a_function_has_its_counts_times_and_use_against_its_request(store, report):
    needs = TaskNeeds(cores=4, memory=4 * GIB)
    store(
        attempt("fit(1)", seconds=100, cpu_seconds=300, peak_memory=2 * GIB, needs=needs),
        attempt("fit(2)", seconds=200, cpu_seconds=600, peak_memory=3 * GIB, needs=needs),
        attempt("fit(3)", "reused", seconds=0.01),
        Summed(beyond_cap={"fit": (1000, 1)}, pieces={"sum": (40, 2), "ones": (10, 3)}),
    )
    lines = report()
    assert "fit 1,002 1 2:30 3:20 3G of 4G 3 of 4" in lines
    assert "Arrays and frames: 50 pieces took 5.0 s, in ones, sum." in lines


def test_failures_are_grouped_by_their_error_without_its_particulars(store, report):
    store(
        attempt("get(1)", "failed", error="TimeoutError"),
        attempt("get(1)"),
        *(attempt(f"fit({n})", "failed", error=f"No file 'm{n}.nc' at step {n}") for n in (1, 2)),
    )
    assert report()[-4:] == [
        "2 failed: fit(1), fit(2)",
        "No file 'm1.nc' at step 1 (and the like)",
        "1 failed after 1:00, done later: get(1)",
        "TimeoutError",
    ]


def test_a_task_that_its_head_did_not_outlive_ran_until_its_jobs_end(store, report):
    store(attempt("member(3)", "running"))
    assert "1 cut short after 59:50: member(3)" in report()


def fits(number, state="done", gibibytes=3, seconds=600, cores=7, memory=4):
    needs = TaskNeeds(cores=8, memory=memory * GIB, timeout=3600)
    used = {"seconds": seconds, "cpu_seconds": cores * seconds, "peak_memory": int(gibibytes * GIB)}
    return [attempt(f"fit({n})", state, needs=needs, **used) for n in range(number)]


ADVICE = {
    'fit peaked at 1.5G of 4G: memory="2G" would do.': fits(3, gibibytes=1.5),
    'fit ran out of memory at 4G: try memory="8G".': fits(1, "failed", gibibytes=4.1),
    'fit lost 2 attempts to too little memory: start its list at memory="8G".': [
        *fits(2, "cut short", gibibytes=4.1),
        *fits(2, gibibytes=6, memory=16),
    ],
    'fit met its timeout of 1:00:00: try timeout="2h".': fits(1, "failed", seconds=3601),
    "fit met its timeout of 1:00:00, and no success took over 10:00: see whether it hangs.": [
        *fits(3),
        *fits(1, "failed", seconds=3601),
    ],
    "fit kept at most 1.5 of 8 cores busy: ask for 2.": fits(3, cores=1.5),
}


@pytest.mark.parametrize("sentence", ADVICE)
def test_it_says_what_a_function_should_ask_for(store, report, sentence):
    store(*ADVICE[sentence])
    assert report()[-2:] == ["Next time:", f"- {sentence}"]


def test_a_ladder_that_few_tasks_climb_gets_no_advice(store, report):
    store(*fits(20), *fits(1, "cut short", gibibytes=4.1), *fits(1, gibibytes=6, memory=16))
    assert "Next time:" not in report()


def test_it_says_what_the_job_should_ask_for(store, report):
    cluster = store(attempt("fit()"), memory="64G", walltime="8h")
    cluster.head.tasks = TaskReport(done=1)
    cluster.head.groups[0] = GroupReport(cpus=1, cpu_seconds=3000, peak_memory=GIB, memory=64 * GIB)
    cluster.store_head()
    memory, walltime = report()[-2:]
    assert 'memory="2G" would do' in memory and 'walltime="2h" would do' in walltime


def test_it_stays_one_screen_however_much_has_happened(store, report, page):
    errors = [f"{letter * 3}Error" for letter in "ABCDEFGHIJKLMNOPQRST"]
    cluster = store(*(attempt(f"f{error}()", "failed", error=error) for error in errors))
    for number in range(1, 50):
        cluster.add_job(number, queued=number, start=60 * number, seconds=3600, verdict=WALLTIME)
    lines = report()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert "And 45 more jobs: 45.00 node-hours, and at most 48:11 in the queue." in lines
    assert "15 others 15 1:00 1:00" in lines
    assert "50 jobs" in page()


def test_the_page_shows_the_end_of_a_failed_tasks_output(store, page):
    cluster = store(attempt("lmp", "failed", log="lmp.log"))
    (cluster.record.folder / "lmp.log").write_bytes(b"step 1\n" * 1000 + b"Lost \xff atoms\n")
    assert "step 1\nLost \ufffd atoms</pre>" in page()


def test_of_many_attempts_the_page_draws_fewer_marks_but_every_failure(store, page, monkeypatch):
    monkeypatch.setattr(timeline, "MARKS", 500)
    done = [attempt(f"f({n})", start=SUBMITTED + 100 + n, seconds=1) for n in range(3000)]
    store(*done, attempt("f(odd)", "failed", start=SUBMITTED + 1000, seconds=0.001))
    html = page()
    assert html.count("<rect") < 700
    assert "<title>f(odd): failed, 1 ms on node1</title>" in html


def test_the_page_replaces_an_earlier_one_but_no_other_file(store, command, page):
    store()
    page(), page()
    Path("notes.html").write_text("mine")
    assert "is not a report" in command("report", "--html", "notes.html", status=1).stderr
    assert Path("notes.html").read_text() == "mine"


def test_a_page_that_cannot_be_written_gets_the_cause(store, command):
    store()
    error = command("report", "--html", "missing/report.html", status=1).stderr
    assert "Cannot write missing/report.html: No such file or directory" in error


LOOKS = """
const failed = document.querySelector(".timeline rect.failed").getBoundingClientRect();
const root = document.documentElement;
return {
  background: getComputedStyle(document.body).backgroundColor,
  isFailureSeen: failed.width >= 1 && failed.height >= 1,
  fits: root.scrollWidth <= root.clientWidth,
  fetched: performance.getEntriesByType("resource").length,
};
"""


def test_a_browser_shows_the_page_in_both_themes_and_fetches_nothing(browser, page):
    campaign(200)
    page()
    browser.get(Path("report.html").absolute().as_uri())
    backgrounds = set()
    for theme in ("light", "dark"):
        feature = {"name": "prefers-color-scheme", "value": theme}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        looks = browser.execute_script(LOOKS)
        backgrounds.add(looks.pop("background"))
        assert looks == {"isFailureSeen": True, "fits": True, "fetched": 0}
    assert len(backgrounds) == 2
