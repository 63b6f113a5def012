"""`tasks`."""

import click

from ..jobs import snapshot, task_records, tracker
from ..jobs.task_records import History
from ..manage import selection
from ..show import display, task_table
from ..store.task_log import AttemptState
from .collector import paused_collector
from .printing import remark


def _left_out(history: History, only_failed: bool) -> list[str]:
    """Return sentences on what is not listed, and where it can be seen."""
    if only_failed:
        cut_short = [record for record in history.records if record.state is AttemptState.CUT_SHORT]
        if cut_short:
            attempts = display.amount(len(cut_short), "attempt")
            return [f"Without --failed, it also lists {attempts} cut short."]
    elif history.pieces:
        pieces = display.amount(sum(total.tasks for total in history.pieces.values()), "piece")
        return [f"Arrays and frames are only counted, here {pieces}: see `mpicluster report`."]
    return []


@click.command("tasks")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
@click.option("--failed", "only_failed", is_flag=True, help="Only the attempts that failed.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@paused_collector()
def tasks_command(cluster: str | None, only_failed: bool, as_json: bool, as_csv: bool) -> None:
    """List each attempt of a cluster's tasks."""
    if as_json and as_csv:
        raise click.UsageError("Give either --json or --csv.")
    observation = tracker.Tracker(selection.find(cluster, closed_too=True)).look()
    history = task_records.read(observation)
    gaps = task_table.gaps(history, snapshot.take(observation))
    records = history.records
    if only_failed:
        records = [record for record in records if record.state is AttemptState.FAILED]
    if as_json:
        text = task_table.as_json(records)
    elif as_csv:
        text = task_table.as_csv(records)
    elif records:
        text = task_table.as_table(records, task_table.short_keys(history.records))
    else:
        text = "No failure has a record." if only_failed else "No task has a record."
    click.echo(text, color=True)  # or click searches all of it for colours to remove
    for sentence in [*gaps, *_left_out(history, only_failed)]:
        remark(sentence)
