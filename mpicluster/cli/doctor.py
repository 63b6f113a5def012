"""`doctor`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from .. import batch
from ..base.errors import InvalidRequest
from ..base.units import count, parse_timeout
from .flags import cluster_flags, keywords

if TYPE_CHECKING:
    from ..doctor.examination import Examination

_COLOURS = {"ok": "green", "warning": "yellow", "FAILED": "red"}
_INDENT = " " * 21


def _say(text: str) -> None:
    click.echo(f"mpicluster: {text}", err=True)


def _seconds(_: click.Context, __: click.Parameter, value: str) -> float:
    try:
        return parse_timeout(value)
    except InvalidRequest as error:
        raise click.BadParameter(str(error)) from None


@contextmanager
def _examination(spec_path: str | None, given: dict[str, Any]) -> Iterator["Examination"]:
    from ..doctor.examination import Examination, other_systems
    from ..request.spec import read

    with ExitStack() as stack:
        merged = dict(given)
        if spec_path is not None:
            spec = read(spec_path)
            stack.enter_context(spec.citing(given))
            merged = {"system": spec.system, **spec.keywords, **given}
        system = merged.pop("system", None)
        for name in () if system else other_systems():
            _say(f"testing {batch.LOCAL}, but {name} answers here: test it with --system {name}")
        yield Examination(system or batch.LOCAL, merged, given.get("nworkers"))


def _print_report(examination: "Examination") -> None:
    report = examination.report()
    for topic, check in report.items():
        result = click.style(f"{check.result:<9}", fg=_COLOURS.get(check.result))
        click.echo(f"{result}{topic:<12}{check.summary}")
        for line in check.evidence:
            click.echo(f"{_INDENT}  {line}")
        if check.remedy:
            click.echo(_INDENT + click.style(check.remedy, bold=True))
    results = [str(check.result) for check in report.values()]
    if examination.is_healthy():
        warnings = results.count("warning")
        click.echo(
            "\nA cluster can run" + (f"; {count(warnings, 'warning')}." if warnings else ".")
        )
    else:
        click.echo(f"\n{results.count('FAILED')} failed, {results.count('skipped')} not checked.")


@click.command("doctor")
@click.argument("spec", required=False)
@click.option(
    "--timeout",
    default="15m",
    show_default=True,
    callback=_seconds,
    help="Give up after this long, the wait in the queue included.",
)
@cluster_flags
def doctor_command(spec: str | None, timeout: float, **flags: Any) -> None:
    """Test the workdir, Python, MPI and the network with a tiny real job.

    Give it the spec or the flags of the cluster that you want. It asks for two nodes, and unless
    they are given, for 1 CPU, 1G and 10 minutes.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    with _examination(spec, keywords(flags)) as examination:
        try:
            examination.run(timeout, _say)
        finally:
            if examination.has_findings():
                _print_report(examination)
    sys.exit(0 if examination.is_healthy() else 1)
