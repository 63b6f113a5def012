"""The command line. A command's module is imported only when it is run, as `list` must be quick."""

import io
import sys
from functools import partial
from importlib import import_module
from typing import Any

import click

from .. import __version__
from ..errors import ClusterError, did_you_mean
from ..show import terminal

#: Each command and its module, in which it is the function `<name>_command`.
_COMMANDS = {
    "run": "starting",
    "start": "starting",
    "list": "showing",
    "status": "showing",
    "logs": "job_logs",
    "tasks": "task_listing",
    "report": "reporting",
    "dashboard": "dashboard_link",
    "scale": "changing",
    "stop": "changing",
    "doctor": "examining",
    "clean": "changing",
}
#: For the mpicluster on a laptop.
_HIDDEN = {"tunnel-end": "tunnel_end"}


def _load(name: str) -> click.Command:
    module = import_module(f".{(_COMMANDS | _HIDDEN)[name]}", __name__)
    command: click.Command = getattr(module, f"{name.replace('-', '_')}_command")
    return command


def _for_terminal(message: str) -> click.ClickException:
    return click.ClickException("\n".join(terminal.inert_lines(message)))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS | _HIDDEN:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}{did_you_mean(cmd_name, _COMMANDS) or '.'}")
        return _load(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (host := ctx.params.get("ssh")) is None or ctx.resilient_parsing:
            return super().resolve_command(ctx, args)
        from .over_ssh import Forwarding

        name, *rest = args
        return name, Forwarding(name, host, ours=partial(_load, name)), rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ClusterError as error:
            raise _for_terminal(str(error)) from None
        except PermissionError as error:
            message = f"{error.filename}: {error.strerror}. It may be another user's."
            raise _for_terminal(message) from None
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mpicluster")
@click.option("--ssh", metavar="HOST", help="Run the command on this login host, through ssh.")
def main(ssh: str | None) -> None:
    """Dask clusters as MPI batch jobs."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # a locale may lack the letters of a task's call
