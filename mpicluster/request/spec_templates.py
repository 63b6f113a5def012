"""Jinja in a spec's values. A spec holds shell lines and so is trusted: the limits are on size."""

import os
import re
from functools import cache

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InvalidRequest, did_you_mean

MAX_LENGTH = 64 * 1024
#: Names, filters and calls, in a whole spec.
MAX_OPERATIONS = 500


class _Variables(dict[str, str]):
    """The `env` of a template."""

    def __missing__(self, name: str) -> jinja2.Undefined:
        return jinja2.StrictUndefined(hint=f"the environment lacks {name!r}")


def _not_none(value: object) -> object:
    if value is None:
        raise jinja2.UndefinedError("a value is missing; give env.get a default")
    return value


@cache
def _sandbox() -> jinja2.Environment:
    return ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        finalize=_not_none,
        comment_start_string="\0{",  # the shell's ${#list} is no comment
    )


def literal(text: str) -> str:
    """Return the template that gives this text."""
    if not _is_template(text):
        return text
    return re.sub(r"\{(?=[{%\r])|\r", _as_expression, text)


def _as_expression(match: re.Match[str]) -> str:
    return f"{{{{ {match[0]!r} }}}}"


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


class Expander:
    """Renders the templates in the values of one spec."""

    def __init__(self, folder_name: str) -> None:
        self._values = {"dir": folder_name, "env": _Variables(os.environ)}
        self._operations = 0
        self._known: dict[str, str] = {}

    def expand(self, text: str) -> str:
        if not _is_template(text):
            return text
        if text not in self._known:
            try:
                self._known[text] = self._render(text)
            except Exception as error:  # an expression can raise anything
                problem = str(error) or type(error).__name__
                raise InvalidRequest(f"in the template: {problem}") from None
        return self._known[text]

    def _render(self, text: str) -> str:
        tree = _sandbox().parse(text)
        self._operations += len(list(tree.find_all((nodes.Name, nodes.Filter, nodes.Call))))
        if self._operations > MAX_OPERATIONS:
            raise InvalidRequest(f"more than the limit of {MAX_OPERATIONS} operations in one spec")
        unknown = meta.find_undeclared_variables(tree) - self._values.keys()
        if unknown:
            name = min(unknown)
            hint = did_you_mean(name, self._values) or "; there are dir and env"
            raise InvalidRequest(f"{name} is undefined{hint}")
        expanded = ""
        for piece in _sandbox().from_string(tree).generate(self._values):
            expanded += piece
            if len(expanded) > MAX_LENGTH:
                raise InvalidRequest(
                    f"the result is longer than the limit of {MAX_LENGTH} characters"
                )
        return expanded
