"""Runs the user's script inside the head's job, for `mpicluster run --detach`."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from ...base import files
from ...base.processes import end_process
from ...base.states import Cause, Verdict
from ...jobs import causes
from ...net import control, keys
from ...store.formats import StopOrder
from ...store.record import SCRIPT_COPY, Launch, Record, lease_period
from .. import driver_context
from . import interpreter

#: For a script that has stopped its own cluster to finish what it was doing.
SCRIPT_EXIT_TIMEOUT = 10.0


def _hold_lease(record: Record, renewed_at: float) -> float:
    """The script is the driver, even between its clients."""
    grace = record.request.grace
    if grace is None or time.monotonic() - renewed_at < lease_period(grace):
        return renewed_at
    with suppress(OSError):
        control.renew_lease(record)
    return time.monotonic()


def run_script(launch: Launch, head_has_ended: Callable[[float], bool]) -> int | None:
    """The job's exit status, or None if that is for the head to say."""
    record, renewed_at = launch.record, 0.0
    while not (head := record.head()).ready:
        renewed_at = _hold_lease(record, renewed_at)
        if head_has_ended(0.2):
            return None
    driver_context.forget_safe_path()
    copy = record.folder / SCRIPT_COPY  # which release 5c0969c did not make
    runner = ["-m", f"{__package__}.run_script", str(copy)] if copy.exists() else []
    script = subprocess.Popen(
        [*interpreter.command(launch), *runner, *record.stored.script],
        env=os.environ | keys.client_environment(record, head.endpoints[0].address),
    )
    while script.poll() is None:
        renewed_at = _hold_lease(record, renewed_at)
        if head_has_ended(0.2):
            is_own_doing = any(order.inside for order in record.orders().values())
            end_process(script, patience=SCRIPT_EXIT_TIMEOUT if is_own_doing else 0)
            return script.returncode if is_own_doing and script.returncode > 0 else None

    status = 128 - script.returncode if script.returncode < 0 else script.returncode
    if status == 0 and record.order("finish"):
        return None
    if status and head_has_ended(1) and not launch.outcome():
        return None  # the script failed because its cluster did
    name = os.path.basename(record.stored.script[0])
    if status:
        evidence = causes.evidence_lines(files.tail(launch.log))
        outcome = Verdict(Cause.SCRIPT_FAILED, f"ran {name}, which exited with {status}", evidence)
    else:
        outcome = Verdict(Cause.FINISHED, f"ran {name} to its end")
    launch.declare(outcome)
    control.deliver(record, "stop", StopOrder(f"the end of {name}"))
    return status
