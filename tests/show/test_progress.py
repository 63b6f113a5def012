"""The waiting line: in a terminal, in a notebook and in a log file."""

import fcntl
import io
import pty
import re
import struct
import sys
import termios
import threading
from contextlib import suppress
from dataclasses import replace

import nbformat
import pytest
from nbclient import NotebookClient
from wcwidth import wcswidth

from mpicluster.show.progress import Progress


@pytest.fixture
def in_terminal(monkeypatch):
    """Calls a function with a terminal of 50 columns as stderr, and returns what it was sent."""

    def run(function, kind="xterm"):
        screen, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
        with open(device, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
            patch.setenv("TERM", kind)
            patch.setattr(sys, "stderr", stream)
            function()
            assert sys.stderr is stream
        sent = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # EIO at the end
            while data := reader.read(4096):
                sent += data
        return sent.decode().replace("\r\n", "\n")

    return run


def on_screen(sent):
    """The lines that are left once every carriage return and erasure has been obeyed."""
    lines = []
    for line in sent.split("\n"):
        shown = ""
        for part in line.split("\r"):
            text, erases, _ = part.partition("\x1b[K")
            shown = text if erases else text + shown[len(text) :]
        lines.append(shown.rstrip())
    return lines


def wait_through(*steps):
    with Progress() as progress:
        for second, info in enumerate(steps):
            progress.show(info, second)


def test_a_terminal_has_one_line_with_the_time_that_is_cut_to_its_width(infos, in_terminal):
    long = replace(infos["queued"], reason="予約\n\x1b[2J" * 20)
    sent = in_terminal(
        lambda: wait_through(long, long, replace(long, reason="", expected_start=""))
    )
    assert on_screen(sent) == ["mpicluster: [0:02] job 4711 is queued", ""]
    drawn = re.findall(r"\r(.*?)\x1b\[K", sent)
    assert [line[12:18] for line in drawn] == ["[0:00]", "[0:01]", "[0:02]"]
    assert max(map(wcswidth, drawn)) == 49
    assert "\x1b[2J" not in sent


def test_notices_and_other_waits_get_lines_of_their_own_and_so_does_an_error(infos, in_terminal):
    queued = replace(infos["queued"], expected_start=None)

    def wait():
        with suppress(KeyboardInterrupt), Progress() as progress:
            progress.show(queued, 0)
            print("a retry", file=sys.stderr)
            progress.show(queued, 1)
            other = threading.Thread(target=wait_through, args=[replace(queued, job_id="9")])
            other.start()
            other.join()
            progress.show(queued, 2)
            raise KeyboardInterrupt
        print("Traceback", file=sys.stderr)

    assert on_screen(in_terminal(wait)) == [
        "a retry",
        "mpicluster: job 9 is queued: Priority",
        "mpicluster: [0:02] job 4711 is queued: Priority",
        "Traceback",
        "",
    ]


def test_a_log_file_and_a_dumb_terminal_get_a_plain_line_for_each_change(infos, in_terminal, capfd):
    steps = [infos[state] for state in ("queued", "queued", "starting", "starting")]
    lines = (
        "mpicluster: job 4711 is queued: Priority; expected to start at 2030-01-02T03:04:05\n"
        "mpicluster: job 4711 is starting: 1 of 4 workers joined\n"
    )
    wait_through(*steps)
    assert capfd.readouterr() == ("", lines)
    assert in_terminal(lambda: wait_through(*steps), "dumb") == lines


def test_a_wait_for_nothing_is_silent(infos, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with Progress() as progress:
        progress.finish(infos["running"])
    assert sys.stderr.getvalue() == ""


NOTICE = """
import gc, os, threading, time
announce = lambda dask_scheduler: dask_scheduler.supervisor.reporter.announce("a retry")
client.run_on_scheduler(announce)
client.submit(abs, 1).result();
"""
INTERRUPT = """
futures = client.map(time.sleep, range(600, 605))
threading.Timer(0.5, os.kill, [os.getpid(), 2]).start()
try:
    client.gather(futures)
except KeyboardInterrupt:
    pass
"""


def test_a_notebook_shows_one_line_then_the_card_in_the_clients_repr_and_the_table(local):
    sources = [
        f"cluster = {local.call()}\ncluster.wait()",
        "client = cluster.get_client()\nclient",
        "cluster.list()",
        NOTICE,
        INTERRUPT,
        "cluster.close(); gc.collect(); time.sleep(0.5)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    cells = NotebookClient(notebook).execute().cells
    waited, client, table, noticed, interrupted, closed = (cell.outputs for cell in cells)
    submitted, line = waited  # neither is on stderr, which a notebook paints red
    assert (submitted.name, line.output_type) == ("stdout", "display_data")
    assert re.fullmatch(
        r"mpicluster: \[\d+:\d\d\] job \d+ is running: 1 of 1 workers joined",
        line.data["text/plain"],
    )

    html = client[-1].data["text/html"]
    links = re.findall(r'href="(http://127\.0\.0\.1:\d+/\w+/status\?token=\w+)"', html)
    assert (len(links), len(set(links))) == (2, 1)
    assert ">Running<" in html
    assert ">Running<" in table[-1].data["text/html"]
    assert [output.text for output in noticed] == ["mpicluster: a retry\n"]
    assert interrupted == closed == []
