"""The lines of job_extra that failed, as the job's script wrote them to its log."""

import re
from itertools import islice

from ..store.record import Launch

#: They are written first, and tasks may write without end.
_FIRST_LINES = 10_000


def failed_lines(launch: Launch) -> list[str]:
    """A sentence for each."""
    if not launch.group.job_extra:
        return []
    try:
        with open(launch.log, errors="replace") as log:
            text = "".join(islice(log, _FIRST_LINES))
    except OSError:  # the log is gone, and the job can do without it
        return []
    found = re.findall(r"(?m)job_extra: exit status (\d+) from: \s*(.*)$", text)
    return [
        f"`{line}` in job_extra failed with exit status {status}"
        for status, line in dict.fromkeys(found)
    ]
