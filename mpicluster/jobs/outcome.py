"""The one function that decides how a run went."""

from ..base.states import Cause, Verdict
from ..base.units import count
from ..store.formats import Unheard
from ..store.record import Launch

#: A run can end so while its job is well.
OF_THE_WORK = (Cause.SCRIPT_FAILED, Cause.TASKS_FAILED)
_NAMED = 10


def of_run(head: Launch, as_told: Verdict, unheard: Unheard) -> Verdict | None:
    """`as_told` is the word of whoever ends the run: its script, its driver, or the head's clock.

    None if the batch system has been first. A script then fails, or even returns, only because its
    cluster is being taken away, so the job's own end has to tell.
    """
    if head.was_signalled():
        return None
    if as_told.cause.is_failure or not unheard.count:
        return as_told
    summary = (
        f"{as_told.summary}, but {count(unheard.count, 'task')} failed and no error was fetched"
    )
    named = list(unheard.errors.items())[:_NAMED]
    evidence = tuple(f"{unheard.calls.get(key, key)}: {error}" for key, error in named)
    remedy = "If failures are expected, fetch them with result(), exception() or gather()."
    return Verdict(Cause.TASKS_FAILED, summary, evidence, remedy)


def of_script(name: str, status: int, evidence: tuple[str, ...] = ()) -> Verdict:
    if status:
        return Verdict(Cause.SCRIPT_FAILED, f"ran {name}, which exited with {status}", evidence)
    return Verdict(Cause.FINISHED, f"ran {name} to its end")
