"""What we write to Grid Engine, and what the user's own directives mean."""

import re
from collections.abc import Iterator, Mapping

from ....base.units import mebibytes
from ....errors import InvalidOption
from ... import directives
from ...job import Job

_SAME_OPTION = {"-wd": "-cwd", "-P": "-A", "h": "hostname", "mf": "mem_free", "vf": "virtual_free"}
#: These describe the submitter's job, and a new job has its own.
OWN_VARIABLES = (
    r"SGE_.*(?<!_PORT)|JOB_(ID|NAME|SCRIPT)|PE(_HOSTFILE)?|N(SLOTS|HOSTS|QUEUES)|QUEUE"
    r"|REQNAME|REQUEST|RESTARTED|ENVIRONMENT|ARC|TMP"
)


def legal_name(name: str) -> str:
    legal = re.sub(r"[^A-Za-z0-9_.+=-]", "_", name)[:200]
    return "_" + legal if re.match(r"[^A-Z_]|(NONE|ALL|TEMPLATE)$", legal, re.I) else legal


def one_word(keyword: str, value: str) -> str:
    """Refuse what a directive cannot hold: it has no escapes, and a # ends it even in quotes."""
    found = re.search(r"""[\s#"'\\]|^-""", value)
    if found:
        raise InvalidOption.of(keyword, f"Grid Engine cannot take {found[0]!r} in {value!r}")
    return value


def checked_id(job_id: str) -> str:
    """Refuse what is no number, which qdel and -hold_jid would read as a name or a pattern."""
    return directives.checked_id("a Grid Engine", r"[1-9][0-9]*", job_id)


def settings(directive: str) -> Iterator[tuple[str, str]]:
    """Yield each option with its value, and each resource of -l as an option without a dash."""
    words = directives.words("gridengine_extra", directive.partition("#")[0], escape="")
    if words and not words[0].startswith("-"):  # skip_directives=["h_rt", "notify"]
        words = ["-l", words[0], "-" + words[0]]
    starts = [k for k, word in enumerate(words) if re.match("-[A-Za-z]", word)]
    is_soft = False
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        option, value = words[start], " ".join(words[start + 1 : end])
        if option in ("-soft", "-hard"):
            is_soft = option == "-soft"
        elif is_soft and option in ("-l", "-q"):
            continue
        elif option == "-l":
            for name, _, amount in (item.partition("=") for item in value.split(",")):
                yield _SAME_OPTION.get(name.strip(), name.strip()), amount
        elif option in ("-ac", "-hold_jid") and value:  # these add to ours
            yield f"{option} {value}", value
        else:
            yield _SAME_OPTION.get(option, option), value


def guesses(job: Job, given: Mapping[str, str]) -> list[str]:
    """Return the likeliest directives, for a script that is rendered away from Grid Engine."""
    name = given.get("-pe", "").partition(" ")[0]
    slots = job.nodes * (job.cpus or 1)
    lines = []
    if slots > 1 or name:
        lines.append(f"-pe {name or 'mpi'} {slots}")
    if job.memory:
        lines.append(f"-l mem_free={mebibytes(job.memory)}M")
    if job.whole_nodes:
        lines.append("-l exclusive=true")
    if job.gpus:
        lines.append(f"-l gpu={job.gpus}")
    if job.account:
        lines.append(f"-A {job.account}")
    return lines
