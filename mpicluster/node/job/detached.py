"""Runs the user's script inside the head's job, for `mpicluster run --detach`."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from ...base import files
from ...base.notices import IN_HEADS_LOG
from ...base.processes import end_process, exit_status
from ...jobs import causes, outcome
from ...manage import run_end
from ...net import control, keys
from ...store.formats import ScriptOrder
from ...store.record import SCRIPT_COPY, Launch, Record, lease_period
from .. import driver_context
from . import interpreter


def _hold_lease(record: Record, renewed_at: float) -> float:
    """The script is the driver, even between its clients."""
    grace = record.request.grace
    if grace is None or time.monotonic() - renewed_at < lease_period(grace):
        return renewed_at
    with suppress(OSError):
        control.renew_lease(record)
    return time.monotonic()


def run_script(
    launch: Launch, head_has_ended: Callable[[float], bool], is_signalled: Callable[[], bool]
) -> int:
    """Returns once the script or the head has ended: the script's status, if that counts."""
    record, renewed_at = launch.record, 0.0
    while not (head := record.head()).ready:
        renewed_at = _hold_lease(record, renewed_at)
        if head_has_ended(0.2):
            return 0
    name = os.path.basename(record.stored.script[0])
    with suppress(OSError):
        record.store_order("script", ScriptOrder(name))
    driver_context.forget_safe_path()
    runner = ["-m", f"{__package__}.run_script", str(record.folder / SCRIPT_COPY)]
    script = subprocess.Popen(
        [*interpreter.command(launch), *runner, *record.stored.script],
        env=os.environ
        | keys.client_environment(record, head.endpoints[0].address)
        | {IN_HEADS_LOG: "1"},
    )
    while script.poll() is None:
        renewed_at = _hold_lease(record, renewed_at)
        if head_has_ended(0.2):
            break
    if script.poll() is None and not record.is_ended_from_inside():
        end_process(script)
        return 0
    while script.poll() is None and not is_signalled():  # it has ended its own cluster
        time.sleep(0.1)
    end_process(script)

    status = exit_status(script.returncode or 0)
    if status == 0 and record.order("finish"):
        return 0
    if status and head_has_ended(1) and not launch.outcome():
        return 0  # the script failed because its cluster did
    as_told = outcome.of_script(name, status, causes.evidence_lines(files.tail(launch.log)))
    if record.is_ended_from_inside():
        run_end.judge_after_end(launch, as_told)
    run_end.from_inside(launch, as_told, by=f"the end of {name}")
    return status
