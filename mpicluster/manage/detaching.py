"""What `run --detach` adds to a submission: its code as it is now, and its continuations."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..base import files, records
from ..base.frozen_modules import Module, Modules
from ..errors import ClusterError, InvalidOption, InvalidRequest
from ..jobs import scripts, submission, tracker
from ..store.record import MODULE_COPIES, SCRIPT_COPY, Launch
from . import own_modules
from .stopping import Stop


def _frozen_modules(script: str, preload: Iterable[str]) -> Modules:
    frozen = Modules(time.time(), {})
    for name, path in own_modules.of_script(script, preload).items():
        if path.endswith(".py"):
            frozen.by_name[name] = Module(path, Path(path).read_bytes())
    return frozen


def copy_of(script: Sequence[str], preload: Iterable[str] = ()) -> dict[str, str | bytes]:
    if not script:
        return {}
    try:
        source = Path(script[0]).read_bytes()
        compile(source, script[0], "exec", dont_inherit=True)
        modules = _frozen_modules(script[0], preload)
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidRequest(f"{script[0]} cannot run, so nothing was submitted: {error}") from None
    return {SCRIPT_COPY: source, MODULE_COPIES: records.to_json(modules)}


def check_resubmit(first: Launch, is_real: bool) -> None:
    system = first.system
    if is_real and not first.record.stored.script:
        raise InvalidOption.of("resubmit", "needs a script, and `run --detach`")
    if not system.submits:
        raise InvalidOption.of("resubmit", "needs new jobs, and an allocation has none")
    given = system.given(first.job._replace(after=()))
    if any("depend" in option or option in ("-hold_jid", "-w") for option in given):
        problem = f"sets the jobs' dependencies, so use after, and not {system.name}_extra"
        raise InvalidOption.of("resubmit", problem)


def queue_continuations(first: Launch) -> None:
    """Submit them all now, since many sites let no job submit another."""
    record = first.record
    before = first
    try:
        for number in range(1, record.stored.resubmit + 1):
            job = first.job._replace(after=(str(before.job_id()),), after_any=True)
            before = submission.plan(
                record,
                number,
                pool=first.pool,
                rung=0,
                job=job,
                system=first.plan.system,
                head=number,
            )
            submission.store(before)
            files.replace(before.script, scripts.render(before))
            submission.submit(before)
    except (ClusterError, OSError) as error:
        Stop("the refusal of its continuation").run(tracker.survey([record]), dependents=False)
        raise InvalidOption(
            f"resubmit: continuation {before.number} could not be submitted, so the jobs before "
            f"it were cancelled. {error}",
            ("resubmit",),
        ) from None
