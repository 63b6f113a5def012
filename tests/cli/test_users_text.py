"""Users' text stays text, and their secrets stay out of a report."""

import csv
import html
import io
import json
import os
import pty
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_events import attempt

from benchmarks.stored_clusters import StoredCluster
from mpicluster.base import call_text
from mpicluster.base.states import Cause, Verdict
from mpicluster.dashboard.access import Access
from mpicluster.net import keys
from mpicluster.show.redaction import Redactor
from mpicluster.store.formats import TaskReport
from mpicluster.store.task_log import Summed, TaskNeeds

MARKUP = ["<script>", "</title>", "</pre>", "<!--", '" onload="', "'", "&lt;", "{{ 1 }}", "é", "x"]
ESCAPES = ["\x1b[2J", "\x1b]0;title\x07", "\x1b", "\x9b31m", "\r", "\n", "\x08", "\x7f", "\u202e"]
FORMULAS = ["=cmd()", "+1", "-2", "@SUM(A1)", " ", "\t", "\r", "\n", ";", ",", '"', "x"]
EXAMPLES = settings(max_examples=25)


def texts(parts):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=5).map("".join)


@pytest.fixture
def everywhere(no_site):
    """Stores a cluster that has the text wherever users' text can be, and returns its workdir."""

    def store(text, **keywords):
        name = "x" + call_text.one_line(text)
        cluster = StoredCluster(name=name, account=name, slurm_extra=[f"--x={name}"], **keywords)
        cluster.record.stored.cwd = f"/{text}"
        cluster.add_job(0, start=9, seconds=99, verdict=Verdict(Cause.CRASH, text, (text,), text))
        own = {"key": text, "kind": text, "node": text, "error": text, "traceback": text}
        failed = attempt(text, "failed", needs=TaskNeeds(pool=text), log="task.log", **own)
        cluster.add_events([failed, Summed(pieces={text: (1, 1)})])
        (cluster.record.folder / "task.log").write_text(text)
        cluster.head.add_notice(text)
        cluster.head.tasks = TaskReport(failed=1, errors=((text, text),), checkpoints=(text,))
        cluster.store_head()
        return str(cluster.record.workdir)

    return store


class Page(HTMLParser):
    def __init__(self, command, workdir):
        super().__init__()
        command("report", workdir, "--html", "report.html")
        self.source, self.tags, self.text = Path("report.html").read_text(), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def plain_page(everywhere, command):
    return Page(command, everywhere("x"))


@EXAMPLES
@given(texts(MARKUP))
def test_it_never_becomes_markup(everywhere, command, plain_page, text):
    page = Page(command, everywhere(text))
    assert page.tags == plain_page.tags
    assert text in page.text


@EXAMPLES
@given(texts(ESCAPES))
def test_it_gives_a_terminal_no_orders(everywhere, command, text):
    workdir = everywhere(f"x{text}")
    commands = [["status"], ["report"], ["tasks"], ["tasks", "--csv"], ["tasks", "--json"]]
    shown = [command(*words, workdir).output for words in commands]
    shown.append(command("logs", workdir, "--task", "x").stderr)
    shown.append(command("logs", workdir, "--task", f"y{text}", status=1).output)
    assert "".join(shown).replace("\n", "").isprintable()


@EXAMPLES
@given(texts(FORMULAS))
def test_it_never_becomes_a_formula(everywhere, command, text):
    table = command("tasks", everywhere(text), "--csv").stdout
    for delimiter in ",;":
        _, row = csv.reader(io.StringIO(table), delimiter=delimiter)
        assert [cell for cell in row if cell.lstrip(' "').startswith(tuple("=+-@"))] == []


@EXAMPLES
@given(texts(MARKUP + ESCAPES + FORMULAS))
def test_json_keeps_it_exactly(everywhere, command, text):
    (fields,) = json.loads(command("tasks", everywhere(text), "--json").stdout)
    assert (fields["key"], fields["call"], fields["error"]) == (text, text, text)


@EXAMPLES
@given(st.binary())
def test_piped_output_stays_byte_for_byte(store, command, data):
    record = store(attempt("f()", log="task.log")).record
    (record.folder / "task.log").write_bytes(b"\x1b[31m" + data)
    done = command("logs", str(record.workdir), "--task", "f()")
    assert done.stdout_bytes == b"\x1b[31m" + data


@pytest.mark.parametrize("flags", [[], ["--task", "f()"]])
def test_output_reaches_a_terminal_without_its_escape_sequences(store, flags):
    record = store(attempt("f()", log="task.log")).record
    for log in (record.folder / "task.log", record.launch_folder(0) / "log"):
        log.write_bytes(b"\x1b]0;title\x07\x1b[31mred\x1b[0m 1%\r2%\t\x1bc\xc2\x9b\xff")
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "mpicluster", "logs", *flags]
    subprocess.run(words, stdout=theirs, stderr=subprocess.DEVNULL, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert terminal.read(1000).decode().rstrip() == "red 1%\r2%\t?c?\ufffd"


def spellings(secret):
    return [
        secret,
        call_text.of_call("f", [secret], {}),
        call_text.of_call("f", ["x" * 35, secret, "y" * 35], {}),
        call_text.of_command(["curl", "-u", secret]),
        json.dumps({"password": secret}),
        shlex.quote(secret),
    ]


@EXAMPLES
@given(st.text("QZJX79'\"\\ \n<&%é", min_size=1, max_size=60).map("QZ{}JX".format))
def test_a_report_holds_no_value_of_env_however_it_is_quoted_or_cut(everywhere, command, secret):
    workdir = everywhere(" ".join(spellings(secret)), env={"PASSWORD": secret})
    shown = html.unescape(Page(command, workdir).source) + command("report", workdir).stdout
    parts = {secret[start : start + 8] for start in range(max(1, len(secret) - 7))}
    assert [part for part in parts if part in shown and part.strip()] == []
    assert "[hidden]" in shown


def test_a_report_holds_no_key_or_token(store, command):
    cluster = store(head="job", head_options={"env": {"OF_THE_HEAD": "hunter2"}})
    record = cluster.record
    key_lines = (record.folder / keys.KEY).read_text().splitlines()[1:-1]
    secrets = [
        keys.token(record),
        Access(record).token,
        Access(record).folder,
        *key_lines,
        "hunter2",
    ]
    cluster.add_events([attempt("f()", "failed", error=" ".join(secrets))])
    workdir = str(record.workdir)
    shown = Page(command, workdir).source + command("report", workdir).stdout
    assert [secret for secret in secrets if secret in shown] == []


def test_a_value_as_short_as_1_is_hidden_only_beside_its_name():
    redactor = Redactor([], [{"THREADS": "1", "EMPTY": ""}])
    assert redactor.line("member(1) with THREADS=1") == "member(1) with [hidden]"
