"""`doctor`."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from .. import batch
from ..base.units import count, parse_timeout
from ..errors import InvalidRequest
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
def _request(spec_path: str | None, given: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    from ..doctor.examination import other_systems
    from ..request.spec import read

    with ExitStack() as stack:
        merged = dict(given)
        if spec_path is not None:
            spec = read(spec_path)
            stack.enter_context(spec.citing(given))
            merged = {"system": spec.system, **spec.keywords, **given}
        system = merged.pop("system", None)
        if not system:
            system = batch.LOCAL
            for name in other_systems():
                _say(f"testing {system}, but {name} answers here: test it with --system {name}")
        yield system, merged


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
    if not examination.is_healthy():
        click.echo(f"\n{results.count('FAILED')} failed, {results.count('skipped')} not checked.")
    elif "warning" in results:
        click.echo(f"\nA cluster can run; {count(results.count('warning'), 'warning')}.")
    else:
        click.echo("\nA cluster can run.")


def _save(system: str, examined: list["Examination"], taken_over: dict[str, Any]) -> bool:
    """Store the settings that worked for every pool, and return whether there were any."""
    from ..doctor import saving

    worked = [examination.what_worked() or {} for examination in examined]
    if not all(worked):
        click.echo("Nothing was saved. Mend what failed, and run this again.")
        return False
    first, *others = worked
    common = {key: first[key] for key in first if all(own[key] == first[key] for own in others)}
    settings = taken_over | common
    path = saving.save(system, settings)
    click.echo(f"\nSaved in {path}, so that MPICluster.{system}() needs no arguments:\n")
    click.echo(saving.updated("", system, settings), nl=False)
    return True


@click.command("doctor")
@click.argument("spec", required=False)
@click.option(
    "--timeout",
    default="15m",
    show_default=True,
    callback=_seconds,
    help="Give up after this long, the wait in the queue included.",
)
@click.option("--save", is_flag=True, help="Store what worked as your defaults for this system.")
@cluster_flags
def doctor_command(spec: str | None, timeout: float, save: bool, **flags: Any) -> None:
    """Test the workdir, Python, MPI and the network with a tiny real job.

    Give it the spec or the flags of the cluster that you want. It asks for two nodes, and unless
    they are given, for 1 CPU, 1G and 10 minutes.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    from ..doctor.examination import examinations
    from ..request import defaults

    given, deadline = keywords(flags), time.monotonic() + timeout
    with _request(spec, given) as (system, merged):
        taken_over = defaults.take_over_jobqueue(system) if save else {}
        pools = examinations(system, taken_over | merged, given.get("nworkers"))
        for index, (pool, examination) in enumerate(pools.items()):
            is_first = index == 0
            try:
                examination.run(timeout if is_first else deadline - time.monotonic(), _say)
            finally:
                if not is_first:
                    click.echo()
                if len(pools) > 1:
                    click.echo(click.style(f"Pool {pool}", bold=True))
                if examination.has_findings():
                    _print_report(examination)
    if save:
        is_well = _save(system, list(pools.values()), taken_over)
    else:
        is_well = all(examination.is_healthy() for examination in pools.values())
    sys.exit(0 if is_well else 1)
