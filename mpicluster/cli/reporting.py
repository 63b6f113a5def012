"""`report`. What only a report needs is imported late, as `--help` imports every command."""

from pathlib import Path

import click

from ..errors import ClusterError
from ..jobs import tracker
from ..manage import selection
from .collector import paused_collector
from .printing import remark

#: A page has its signature within so many bytes of its start.
_START = 1000


def write_page(path: Path, page: str, signature: str) -> None:
    """Replace an earlier report, but no other file."""
    try:
        if path.is_file():
            with open(path, "rb") as file:
                start = file.read(_START)
            if start and signature.encode() not in start:
                raise ClusterError(
                    f"{path} is not a report, and would be lost. Remove it, or choose another name."
                )
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ClusterError(f"Cannot write {path}: {error.strerror}.") from None


@click.command("report")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
@click.option(
    "--html",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write it as one page, with a timeline.",
)
@paused_collector()
def report_command(cluster: str | None, path: Path | None) -> None:
    """Sum up how a cluster went, and what to ask for next time."""
    from ..show.report import Evidence

    evidence = Evidence.gather(tracker.Tracker(selection.find(cluster, closed_too=True)).look())
    if path is None:
        from ..show import report_text

        click.echo(report_text.render(evidence))
    else:
        from ..show import report_page

        write_page(path, report_page.render(evidence), report_page.SIGNATURE)
        remark(f"Wrote {path}")
