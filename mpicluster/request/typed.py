"""What a person means by a value in a YAML file, be it a spec or Dask's configuration, where YAML
would make something else of it."""

import re

import yaml

from . import options

DIRECTIVE = r"#(?:SBATCH|PBS|BSUB|\$|(?i:flux):)[ \t]+-[^\r\n\0]*"
_LABELS = ("tags", "after", "skip_directives")


def _lost_directive(node: yaml.Node) -> str | None:
    """Return the directive of `- #SBATCH --qos=long`, which to YAML is an empty item."""
    mark = node.end_mark
    match = re.compile(rf"[ \t]+({DIRECTIVE})").match(mark.buffer or "", mark.pointer or 0)
    return match[1].strip() if match else None


def text(keyword: str | None, node: yaml.ScalarNode) -> str | None:
    if node.style is not None:
        return str(node.value)
    if not node.value and re.search("(?<!job)_extra$|_extra_directives$", keyword or ""):
        return _lost_directive(node)
    if node.value in ("", "~", "null", "Null", "NULL"):
        return None
    if keyword and node.value == "None":
        return None
    return str(node.value)


def at_commas(keyword: str | None, value: str) -> str | list[str]:
    """Split `a, b` into a list. A number needs the space, as 1,500 is one; `a,b` is one queue."""
    is_ladder = keyword in options.LADDERS and keyword != "queue"
    if not (is_ladder or keyword in _LABELS):
        return value
    parts = re.split(r",\s+" if is_ladder else ",", value)
    return value if len(parts) == 1 else [part.strip() for part in parts if part.strip()]


def keyword_at(place: tuple[str, ...]) -> str | None:
    """Return the keyword at this place. None for the name of a pool or of a variable."""
    inner = place[2:] if place[:1] == ("pools",) else place
    inner = inner[1:] if inner[:1] == ("head_options",) else inner
    return inner[0] if len(inner) == 1 else None
