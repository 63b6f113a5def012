"""`--ssh`: has the centre's own mpicluster run a command. We read only the words that name files,
so that it may know commands and flags that we do not."""

import os
import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ..errors import ClusterError, ClusterNotFound
from ..manage.selection import SPEC_SUFFIXES
from ..remote import hosts
from ..remote.copies import Copies
from ..remote.hosts import Host
from ..remote.login import ConnectionFailed, Login
from ..remote.marked_stream import MARK
from ..remote.ssh import Ssh
from ..remote.tunnel import Tunnel
from ..show import terminal
from .printing import LogPrinter, remark

#: As ssh itself ends, so that a script can tell it from the command's failure.
_SSH_FAILED = 255


def _parsed(command: click.Command, words: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {"resilient_parsing": True, "ignore_unknown_options": True}
    return command.make_context(words[0], words[1:], **settings).params


def _change_value(words: list[str], flag: str, change: Callable[[str], str]) -> None:
    for index, word in enumerate(words):
        if word == "--":
            return
        if word == flag and words[index + 1 :]:
            words[index + 1] = change(words[index + 1])
        elif word.startswith(f"{flag}="):
            words[index] = f"{flag}={change(word.partition('=')[2])}"


def _names_file(word: str) -> bool:
    """The others are flags that we do not know, and their values."""
    return os.path.isfile(word) or word.lower().endswith((".py", *SPEC_SUFFIXES)) or "/" in word


def _copy_files(words: list[str], given: dict[str, Any]) -> Copies:
    """Gather the files that the words name, and make the words name their copies."""
    copies = Copies()

    def add_template(value: str) -> str:
        return copies.add(value) if os.path.isfile(value) else value  # or it is the text itself

    _change_value(words, "--commands", copies.add)
    _change_value(words, "--template", add_template)
    arguments = given.get("words") or [given.get("spec") or ""]
    for word in filter(_names_file, arguments):
        if word.startswith("-") and not os.path.isfile(word):
            continue
        words[words.index(word, 1)] = copies.add(word)
        if not word.lower().endswith(SPEC_SUFFIXES):  # the script, whose arguments follow
            if words[0] == "run" and os.path.isfile(word):
                copies.add_modules(word, list(given.get("preload") or ()))
            break
    return copies


def _run(host: Host, words: list[str], copies: Copies | None) -> int:
    printer = LogPrinter()
    with closing(Login(host, Ssh(host.name), words, copies)) as login:

        def interrupt(*_: object) -> None:
            """The first lets the command clear up. A second one hangs up."""
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if not login.has_begun:
                raise KeyboardInterrupt
            login.interrupt()

        signal.signal(signal.SIGINT, interrupt)
        for chunk in login.output():
            printer.write(chunk)
        return login.status()


def _fetch_report(host: Host, words: list[str], path: Path) -> int:
    from ..show.report_page import SIGNATURE
    from .reporting import write_page

    _change_value(words, "--html", lambda _: MARK)
    with closing(Login(host, Ssh(host.name), words, shows_errors=False)) as login:
        page = b"".join(login.output())
        if status := login.status():
            click.echo(login.last_errors(), err=True)
            return status
    write_page(path, page.decode(errors="replace"), SIGNATURE)
    remark(f"Wrote {path}")
    return 0


def _serve_dashboard(host: Host, cluster: str | None) -> int:
    with closing(Tunnel(host, cluster, with_scheduler=False)) as tunnel:
        click.echo(tunnel.dashboard_link)
        remark("The link works until the cluster ends, or until you press Ctrl-C.")
        error = tunnel.keep_open()
    if not isinstance(error, ClusterNotFound):
        raise error or ClusterError("The tunnel was closed.")
    remark(str(error))
    return 0


def _forward(host: Host, words: list[str], ours: Callable[[], click.Command]) -> int:
    if words[0] in ("run", "start", "doctor"):
        copies = _copy_files(words, _parsed(ours(), words))
        copies.add_earlier(host.name, [os.curdir])
        return _run(host, words, copies)
    if words[0] == "report" and (path := _parsed(ours(), words)["path"]):
        return _fetch_report(host, words, path)
    if words[0] == "dashboard":
        context = ours().make_context(
            words[0], words[1:], parent=click.get_current_context().parent
        )
        return _serve_dashboard(host, context.params["cluster"])
    return _run(host, words, None)


class Forwarding(click.Command):
    """Stands in for a command, and takes any words. `ours` gives our own version of it."""

    def __init__(self, name: str, host: str, ours: Callable[[], click.Command]) -> None:
        super().__init__(name)
        self._host, self._ours = host, ours

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return []

    def invoke(self, ctx: click.Context) -> None:
        try:
            ctx.exit(_forward(hosts.get(self._host), [str(self.name), *ctx.args], self._ours))
        except ConnectionFailed as error:
            click.echo("\n".join(terminal.inert_lines(f"Error: {error}")), err=True)
            ctx.exit(_SSH_FAILED)
