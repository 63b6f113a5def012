"""The HTML reprs, and the list as text."""

import re
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, python

from mpicluster import MPICluster
from mpicluster.base.states import JobState
from mpicluster.jobs.snapshot import Tasks
from mpicluster.show import cards, display

SHOWN = {
    "queued": ["era5 Queued", "job 4711", "Priority", "2030-01-02T03:04:05", "Memory 64G per node"],
    "starting": ["Starting", "Workers 1 of 4 joined", "Time 3:07 used, 1:56:53 left"],
    "running": [
        "Cores 128",
        "Workers' memory 240G",
        "in 10:00: no task for",
        "peak memory 16G of 64G",
    ],
    "retrying": ["simulate 0 of 4 nodes", "2 of 5", "at 16G; retrying", "was refused", "member-7"],
    "ending": ["Ending", "COMPLETING"],
    "unknown": ["Unknown", "did not answer"],
    "failed": ["Failed", "ran out of memory. oom-kill event Ask for more. Log: /w/log"],
    "closed": ["Closed", "was stopped", "Node-hours 1.50", "16G of 64G", "CPU use 80%"],
}
#: What the page sets, and what the system prefers. The two need not agree.
THEMES = {
    "JupyterLab light": ("color: #000000de; background: #fff", "dark"),
    "JupyterLab dark": ("color: #ffffffde; background: #111", "light"),
    "VS Code dark": ("color: #ccc; background: #1f1f1f", "light"),
    "the system's light": ("color-scheme: light dark; background: Canvas", "light"),
    "the system's dark": ("color-scheme: light dark; background: Canvas", "dark"),
}
#: The WCAG contrast of each piece of text, from its colours painted over one another.
CONTRASTS = """
const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
function paint(colour, opacity) {
  Object.assign(canvas, {fillStyle: colour, globalAlpha: opacity}).fillRect(0, 0, 1, 1);
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(
    c => c <= 10 ? c / 255 / 12.92 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const behind = e => (e.parentElement && behind(e.parentElement),
                     paint(getComputedStyle(e).backgroundColor, 1));
const opacity = e => e ? getComputedStyle(e).opacity * opacity(e.parentElement) : 1;
return [...document.querySelectorAll(".mpicluster *")]
  .filter(e => [...e.childNodes].some(n => n.nodeType == Node.TEXT_NODE && n.data.trim()))
  .map(e => {
    const back = behind(e), fore = paint(getComputedStyle(e).color, opacity(e));
    return [Math.max(back / fore, fore / back), e.textContent];
  });
"""
BADGES = """
return [...document.querySelectorAll(".mc-state")].map(
  e => [e.textContent, getComputedStyle(e).color]);
"""


class Page(HTMLParser):
    """As a notebook that drops styles shows it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self._data = [], []
        self.feed(re.sub(r"(?s)<style>.*?</style>", "", html, count=1))
        self.text = " ".join("".join(self._data).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self._data.append(data)


@pytest.mark.parametrize("state", SHOWN)
def test_each_state_is_told_in_words_even_without_styles(infos, state):
    text = Page(cards.render(infos[state], None)).text
    assert [part for part in SHOWN[state] if part not in text] == []


def test_every_state_can_be_read_in_light_and_dark_themes(infos, browser):
    html = "".join(cards.render(info, "/status") for info in infos.values())
    html += cards.table(infos.values())
    browser.get("about:blank")
    for theme, (style, preferred) in THEMES.items():
        feature = {"name": "prefers-color-scheme", "value": preferred}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        fill = "document.documentElement.style = arguments[0]; document.body.innerHTML=arguments[1]"
        browser.execute_script(fill, style, html)
        contrast, text = min(browser.execute_script(CONTRASTS))
        assert contrast >= 4.5, (theme, text)
        colours = dict(browser.execute_script(BADGES))
        states = ("Queued", "Starting", "Running", "Failed", "Closed")
        assert len({colours[state] for state in states}) == len(states)


def everywhere(infos, text):
    failed, live = infos["failed"], infos["retrying"]
    common = {"name": text, "tags": (text,), "workdir": Path(f"/{text}"), "reason": text}
    common["jobs"] = (replace(live.jobs[0], job=text, pool=text, reason=text),)
    pools = tuple(replace(pool, name=text, failure=text) for pool in live.pools)
    error = f"{text}\n  {text}\n{text} Log: {text}"
    live = replace(live, pools=pools, notices=(text,), failed_tasks=(text,), expected_start=text)
    return [replace(failed, error=error, log_lines=(text,), **common), replace(live, **common)]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["<i>", "</div>", "<!--", '" x="', "&lt;", "{{ 1 }}", "é", "x"])))
def test_text_from_users_and_logs_never_becomes_markup(infos, parts):
    def page(text):
        both = everywhere(infos, text)
        return Page("".join(cards.render(info, text) for info in both) + cards.table(both))

    text = "x" + "".join(parts)
    shown = page(text)
    assert shown.tags == page("x").tags
    assert text in shown.text


def test_a_log_that_is_not_utf8_can_be_sent_to_a_notebook(infos):
    record = MPICluster.local(submit=False)._record
    html = cards.card(record, lambda: replace(infos["failed"], log_lines=("caf\udce9",)))
    assert b"caf?" in html.encode()


def test_a_card_keeps_to_the_head_and_the_latest_of_many_jobs(infos):
    jobs = tuple(replace(infos["running"].jobs[0], job=f"j{k}.") for k in range(500))
    text = Page(cards.render(replace(infos["running"], jobs=jobs), None)).text
    assert ("j0." in text, "j1." in text, "j499." in text) == (True, False, True)
    assert "And 480 more" in text


def test_failed_tasks_that_a_card_leaves_out_are_counted(infos):
    errors = tuple((f"key-{k}", "ValueError") for k in range(20))
    tasks = Tasks(failed=300, errors=errors, calls=(("key-9", "member(9)"),))
    text = Page(cards.render(replace(infos["running"], tasks=tasks), None)).text
    assert "member(9): ValueError" in text
    assert "And 290 more" in text


def test_a_card_gives_the_reason_of_every_running_job(infos):
    job = replace(infos["running"].jobs[0], state=JobState.RUNNING, reason="it runs tasks")
    jobs = [replace(job, job=str(number)) for number in range(1, 31)]
    jobs.append(replace(job, job="31", reason="idle"))
    text = Page(cards.face(replace(infos["running"], jobs=tuple(jobs)), None)).text
    assert f"{', '.join(map(str, range(1, 31)))}: it runs tasks. Job 31: idle." in text


def test_a_cluster_that_was_not_submitted_says_so():
    cluster = MPICluster.local(submit=False)
    assert "Not submitted" in Page(cluster._repr_html_()).text
    assert cluster.dashboard_link is None


def test_a_text_table_has_one_aligned_line_for_each_cluster(infos):
    odd = replace(infos["queued"], name="a\x1b[2Jb", reason="first\nsecond")
    assert display.table([odd, infos["running"]]).splitlines() == [
        "NAME    JOB   STATE    NODES  TIME  TASKS  WORKDIR  REASON",
        "a?[2Jb  4711  queued   0/4    -     -      /w       first",
        "era5    4711  running  4/4    3:07  -      /w",
    ]
    assert repr(MPICluster.list()) == Page(MPICluster.list()._repr_html_()).text == "No clusters."


def test_reprs_of_a_queued_cluster_run_no_command_and_survive_damaged_files(slurm, monkeypatch):
    slurm.start(queue="closed", name="<waits>")
    (cluster,) = listed = MPICluster.list()
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", None)
        assert "<waits> Queued" in Page(cluster._repr_html_()).text
        assert (
            f"[0] <waits> Queued job {cluster.job_id} · 0/1 nodes"
            in Page(listed._repr_html_()).text
        )
        assert cluster.dashboard_link is None
        text = repr(listed)
    columns = [line.split()[:6] for line in cli("list").stdout.splitlines()]
    assert [line.split()[:6] for line in text.splitlines()] == columns
    python("""
        import sys
        from mpicluster.cli import main
        main(["list"], standalone_mode=False)
        assert not {"jinja2", "dask", "distributed", "tornado"} & sys.modules.keys()
    """)

    head = cluster._record.folder / "head.json"
    head.write_text("{")
    try:
        for shown in (cluster._repr_html_(), listed._repr_html_(), repr(listed)):
            assert "queued" in shown.lower()
        assert cluster.dashboard_link is None
    finally:
        head.unlink()
