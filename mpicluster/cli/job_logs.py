"""`logs`."""

import time

import click

from ..jobs import snapshot, tracker
from ..manage import selection
from ..show import display
from ..store.record import Launch
from . import task_logs
from .printing import GrowingFile, LogPrinter, remark


def _print_job_logs(watched: tracker.Tracker, follow: bool) -> None:
    printer = LogPrinter()
    logs: dict[Launch, GrowingFile] = {}
    complete: set[Launch] = set()
    shown = None
    while True:
        observation = watched.look()
        for view in snapshot.in_order(observation.jobs):
            launch = view.launch
            if launch in complete:
                continue
            for data in logs.setdefault(launch, GrowingFile(launch.log)).new_bytes():
                if len(observation.jobs) > 1 and launch is not shown:
                    printer.say(f"==> {launch} <==")
                shown = launch
                printer.write(data)
            if view.is_settled:
                complete.add(launch)
        if not follow or not observation.has_jobs:
            break
        time.sleep(task_logs.FOLLOW_SECONDS)
    if shown is None:
        remark(f"There is no log: {display.progress_line(snapshot.take(observation))}")


@click.command("logs")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
@click.option(
    "--task",
    metavar="KEY",
    help="One task's output and traceback. KEY is its key, a unique start of that, or its call.",
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the cluster or the task has ended.")
def logs_command(cluster: str | None, task: str | None, follow: bool) -> None:
    """Print what a cluster's jobs have written, or one of its tasks."""
    if task is not None and not task.strip():
        raise click.BadParameter("it is empty; give a task's key or call.", param_hint="--task")
    watched = tracker.Tracker(selection.find(cluster, closed_too=True))
    if task is None:
        _print_job_logs(watched, follow)
    else:
        task_logs.print_logs(watched, task, follow)
