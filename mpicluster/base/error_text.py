"""An error as text, for `status` and the record of tasks."""

import subprocess
import traceback

from .call_text import last_line, one_line, shortened

_LONGEST_PART = 150


def _said_by_program(error: BaseException | None) -> str:
    if not isinstance(error, subprocess.CalledProcessError | subprocess.TimeoutExpired):
        return ""
    said = (error.stderr or error.stdout or "")[-2000:]
    return last_line(said.decode(errors="replace") if isinstance(said, bytes) else said)


def on_one_line(error: BaseException | None) -> str:
    """Its type and first line, and then the last that it or its program has to say."""
    described = traceback.TracebackException(type(error), error, None, compact=True)  # type: ignore[arg-type]
    message = str(described).strip()[:100_000]
    first = message.partition("\n")[0].strip()
    last = _said_by_program(error) or last_line(message)
    parts = [shortened(part, _LONGEST_PART) for part in dict.fromkeys([first, last]) if part]
    return one_line(f"{type(error).__name__}: {' … '.join(parts)}".removesuffix(": "))


def with_frames(error: BaseException | None, frames: str) -> str:
    """As Python prints it."""
    message = "".join(traceback.format_exception_only(type(error), error))
    text = f"Traceback (most recent call last):\n{frames}{message}"
    return text.encode(errors="replace").decode()
