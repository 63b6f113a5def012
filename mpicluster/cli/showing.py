"""`list`, `status` and `logs`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import click

from ..jobs import snapshot, tracker
from ..manage import selection
from ..show import display
from ..store.record import Launch

_COLOURS = {"running": "green", "failed": "red", "closed": "bright_black"}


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
    else:
        click.echo(
            "No clusters." if ended_too else "No live clusters; --all shows those that ended."
        )


@click.command("status")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", is_flag=True, help="Follow it, until it has ended.")
def status_command(cluster: str | None, as_json: bool, watch: bool) -> None:
    """Show how a cluster is, or why it ended."""
    watched, shown = tracker.Tracker(selection.find(cluster, closed_too=True)), None
    while True:
        info = snapshot.take(watched.look())
        gist = info.state, info.reason, info.notices, display.task_counts(info.tasks)
        if watch and sys.stdout.isatty() and not as_json:
            click.clear()
            shown = None
        if gist != shown:  # a log gets only the changes
            plain = json.dumps(snapshot.to_plain(info), indent=None if watch else 2)
            click.echo(plain if as_json else display.details(info) + "\n" * watch)
        if not watch or info.status not in ("Q", "R"):
            return
        shown = gist
        time.sleep(2)


def _new_bytes(launch: Launch, offsets: dict[str, int]) -> Iterator[bytes]:
    with suppress(FileNotFoundError), open(launch.log, "rb") as log:
        log.seek(offsets.get(launch.token, 0))
        while data := log.read(2**20):
            offsets[launch.token] = log.tell()
            yield data


@click.command("logs")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
@click.option("-f", "--follow", is_flag=True, help="Go on until the cluster has ended.")
def logs_command(cluster: str | None, follow: bool) -> None:
    """Print what a cluster's jobs have written."""
    watched = tracker.Tracker(selection.find(cluster, closed_too=True))
    offsets: dict[str, int] = {}
    shown, complete = None, set[Launch]()
    while True:
        observation = watched.look()
        for view in observation.jobs:
            for data in () if view.launch in complete else _new_bytes(view.launch, offsets):
                if len(observation.jobs) > 1 and view.launch is not shown:
                    click.echo(f"==> {view.launch} <==")
                shown = view.launch
                click.echo(data, nl=False)
        complete.update(view.launch for view in observation.jobs if view.is_settled)
        if not follow or not observation.has_jobs:
            break
        time.sleep(0.5)
    if shown is None:
        click.echo(
            f"There is no log: {display.progress_line(snapshot.take(observation))}", err=True
        )
