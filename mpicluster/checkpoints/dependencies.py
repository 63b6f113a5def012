"""The files that a result depends on: made from a call's trace, and checked at each later call."""

import glob
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec import Struct

from . import command_lines, file_states
from .file_states import State
from .tracing import Trace


class Dependencies(Struct, omit_defaults=True):
    cwd: str
    #: The content of each; None for one that was looked for in vain.
    inputs: dict[str, str | None] = {}
    #: What the call has changed, of the files that it read or named.
    outputs: list[str] = []
    #: Outputs that it read first. They count as the function's last call has left them.
    patched: list[str] = []
    #: Where it has left something. A later run of the call that goes there too has replaced that.
    places: list[str] = []
    #: Outputs and folders that an argument names, which must still be there.
    required: list[str] = []
    #: Inputs that changed while it ran. If they do so again, they are outputs.
    doubted: list[str] = []
    #: What each pattern matched before the call, and after it.
    listings: dict[str, tuple[str, str]] = {}
    programs: dict[str, str] = {}
    #: A digest of each variable of the environment, as the call found it.
    variables: dict[str, str | None] = {}


def named_files(words: Collection[str], cwd: str) -> list[str]:
    paths = file_states.possible_paths(words, cwd)
    return [path for path in paths if os.path.isfile(os.path.join(cwd, path))]


def declared_files(declared: str, cwd: str) -> Iterator[str]:
    """For a path, a folder or a glob."""
    declared = os.path.expanduser(declared)
    is_there = os.path.exists(os.path.join(cwd, declared))
    for match in [declared] if is_there else file_states.matches(declared, cwd):
        within = file_states.matches(os.path.join(glob.escape(match), "**"), cwd)
        yield from (path for path in (match, *within) if os.path.isfile(os.path.join(cwd, path)))


def of_trace(
    trace: Trace,
    named: Iterable[str],
    argument_words: Collection[str],
    known_outputs: Collection[str],
) -> Dependencies:
    """`named` are the files that arguments, values and `inputs` name, now that the call is over."""
    found = Dependencies(trace.cwd, programs=trace.programs, places=sorted(trace.places))
    for path, before in (dict.fromkeys(named) | trace.met).items():
        after = file_states.of(trace.locate(path))
        if before == after and (before or not trace.is_written(path)):
            found.inputs[path] = before and before.content
        elif path in known_outputs or _is_output(trace, path, before, after):
            found.outputs.append(path)
            if before and after and _was_patched(trace, path, before, after):
                found.patched.append(path)
        else:
            found.inputs[path] = before and before.content
            if not (before and after and before.content == after.content):
                found.doubted.append(path)
    in_lines = _named_in_lines(trace.launched.intersection(argument_words))
    for path in file_states.possible_paths({*argument_words, *in_lines}, trace.cwd):
        if path not in found.inputs and os.path.exists(trace.locate(path)):
            found.required.append(path)
    for pattern, names in trace.listings.items():
        found.listings[pattern] = names, file_states.of_listing(pattern, trace.cwd)
    return found


def _named_in_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield the files of the arguments that were run as a shell's lines, but not their logs."""
    for line in lines:
        for word in command_lines.words(["sh", "-c", line], os.environ):
            if word.role in ("file", "output"):
                yield word.path


def _is_output(trace: Trace, path: str, before: State | None, after: State | None) -> bool:
    """For a file that has changed. If somebody else has edited it, the result is already stale."""
    if trace.is_written(path):
        return True
    if path in trace.opened and trace.launched_at is None:
        return False
    if before is None or after is None or path in trace.overwritten:
        return True
    return file_states.was_appended_to(trace.locate(path), before, after)


def _was_patched(trace: Trace, path: str, before: State, after: State) -> bool:
    if trace.is_written(path):  # a log may be read too
        is_log = file_states.was_appended_to(trace.locate(path), before, after)
        return path in trace.opened and not is_log
    return path not in trace.overwritten


def _content(cwd: str, path: str) -> str | None:
    state = file_states.of(os.path.join(cwd, path))
    return state and state.content


def _was_edited(path: str, left: State | None) -> bool:
    """Other calls may be appending to it just now."""
    now = file_states.of(path)
    if now is None or left is None or now.content == left.content:
        return False
    return not file_states.was_appended_to(path, left._replace(stamp=now.stamp), now)


def why_stale(
    stored: Dependencies, named: Iterable[str], cwd: str, as_left: Callable[[str], State | None]
) -> str | None:
    for path in stored.patched:
        if _was_edited(os.path.join(cwd, path), as_left(path)):
            return f"{_shown(path, cwd)} changed"
    for path, content in stored.inputs.items():
        if (now := _content(cwd, path)) != content:
            if path in stored.doubted:
                return f"{_shown(path, cwd)} changed while it ran"
            what = "is gone" if now is None else "is new" if content is None else "changed"
            return f"{_shown(path, cwd)} {what}"
        # In a copy of the project, an absolute path may well be made from the working directory.
        if cwd != stored.cwd and path.startswith(os.path.join(stored.cwd, "")):
            counterpart = os.path.relpath(path, stored.cwd)
            if _content(cwd, counterpart) not in (None, content):
                return f"{counterpart} changed"
    for path in sorted(set(named).difference(stored.inputs, stored.outputs)):
        return f"{_shown(path, cwd)} is new"
    for path in stored.required:
        if not os.path.exists(os.path.join(cwd, path)):
            return f"{_shown(path, cwd)} is gone"
    for pattern, accepted in stored.listings.items():
        if file_states.of_listing(pattern, cwd) not in accepted:
            return f"{_shown(pattern, cwd)} matches other files"
    for name, path in stored.programs.items():
        program = shutil.which(name) or path  # a login host may lack the job's modules
        if program != path and _content(cwd, program) != stored.inputs.get(path):
            return f"{name} is another program"
    return None


def _shown(path: str, cwd: str) -> str:
    return os.path.normpath(path).removeprefix(os.path.join(cwd, ""))


def as_trace(stored: Dependencies, cwd: str) -> Trace:
    """For a call that has used this result, and so depends on the same."""
    trace = Trace(cwd, programs=stored.programs, variables=set(stored.variables))
    trace.met = {path: file_states.of(trace.locate(path)) for path in stored.inputs}
    for pattern in stored.listings:
        trace.list(pattern)
    return trace
