"""`list` and `status`."""

import json
import sys
import time

import click

from ..jobs import snapshot, tracker
from ..jobs.snapshot import Info
from ..manage import selection
from ..show import display

_COLOURS = {"running": "green", "failed": "red", "closed": "bright_black"}
_WATCH_SECONDS = 2


def _coloured(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state.strip(), "yellow"))


@click.command("list")
@click.option("--all", "ended_too", is_flag=True, help="Also those that have ended.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_command(ended_too: bool, as_json: bool) -> None:
    """List your clusters."""
    infos = list(map(snapshot.take, tracker.listed(ended_too=ended_too)))
    if as_json:
        click.echo(json.dumps([snapshot.to_plain(info) for info in infos], indent=2))
    elif infos:
        click.echo(display.table(infos, _coloured))
    elif ended_too:
        click.echo("No clusters.")
    else:
        click.echo("No live clusters; --all shows those that ended.")


def _gist(info: Info) -> object:
    return info.state, info.reason, info.notices, display.task_counts(info.tasks)


def _watch(watched: tracker.Tracker, as_json: bool) -> None:
    """Redraw a terminal at each look. A file or a pipe gets only the changes."""
    redraws = sys.stdout.isatty() and not as_json
    shown = None
    while True:
        info = snapshot.take(watched.look())
        if redraws:
            click.clear()
        if redraws or _gist(info) != shown:
            if as_json:
                click.echo(json.dumps(snapshot.to_plain(info)))
            else:
                click.echo(display.details(info) + "\n")
        if not display.is_live(info):
            return
        shown = _gist(info)
        time.sleep(_WATCH_SECONDS)


@click.command("status")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", is_flag=True, help="Follow it, until it has ended.")
def status_command(cluster: str | None, as_json: bool, watch: bool) -> None:
    """Show how a cluster is, or why it ended."""
    watched = tracker.Tracker(selection.find(cluster, closed_too=True))
    if watch:
        _watch(watched, as_json)
        return
    info = snapshot.take(watched.look())
    if as_json:
        click.echo(json.dumps(snapshot.to_plain(info), indent=2))
    else:
        click.echo(display.details(info))
