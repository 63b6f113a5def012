"""The one function that decides how a run went."""

from ..base.states import Cause, Verdict
from ..base.units import count
from ..store.formats import ScriptOrder, Unheard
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
    if not as_told.cause.is_failure and unheard.unfinished and not unheard.count:
        summary = f"{as_told.summary}, but left {count(unheard.unfinished, 'task')} unfinished"
        remedy = "To let fire-and-forget tasks finish, end with close_when_done()."
        return Verdict(Cause.TASKS_FAILED, summary, (), remedy)
    if as_told.cause.is_failure or not unheard.count:
        return as_told
    summary = (
        f"{as_told.summary}, but {count(unheard.count, 'task')} failed and no error was fetched"
    )
    named = list(unheard.errors.items())[:_NAMED]
    evidence = tuple(f"{unheard.calls.get(key, key)}: {error}" for key, error in named)
    remedy = "If failures are expected, fetch them with result(), exception() or gather()."
    return Verdict(Cause.TASKS_FAILED, summary, evidence, remedy)


def of_own_end(because: str, script: ScriptOrder | None, has_handed_over: bool) -> Verdict:
    """For a cluster that ends by itself."""
    if script and script.failure:
        return Verdict(Cause.SCRIPT_FAILED, f"ended after its tasks, but {script.failure}")
    if script and not has_handed_over:
        summary = f"ended before {script.what} had: {because}"
        return Verdict(Cause.SCRIPT_FAILED, summary)
    return Verdict(Cause.FINISHED, f"ended by itself: {because}")


def of_error(error: BaseException | None, what: str) -> Verdict | None:
    """The failure of a driver that ends its cluster with this exception, if it is one."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    summary = f"was closed, as {what} raised {type(error).__name__}"
    return Verdict(Cause.SCRIPT_FAILED, summary, tuple(str(error).splitlines()[:3]))


def of_script(name: str, status: int, evidence: tuple[str, ...] = ()) -> Verdict:
    if status:
        return Verdict(Cause.SCRIPT_FAILED, f"ran {name}, which exited with {status}", evidence)
    return Verdict(Cause.FINISHED, f"ran {name} to its end")
