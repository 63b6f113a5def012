"""The words of a command line that may name files."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

_SHELLS = frozenset(["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh"])
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*)|:?\?[^{}]*)?\})")


class Word(NamedTuple):
    #: Relative to the command's folder, or absolute.
    path: str
    role: Literal["file", "program", "pattern", "output", "log"] = "file"


def words(argv: Sequence[str], env: Mapping[str, str]) -> Iterator[Word]:
    is_shell = is_line = False
    for before, word in zip(["", *argv], argv, strict=False):
        if before == "-m":  # as Python takes a module
            yield Word(word.replace(".", os.sep) + ".py")
        if is_line:
            yield from _of_shell(word, env)
        elif os.path.basename(word) not in _SHELLS:  # which an update of the system would change
            yield from _of_word(word, "")
        is_shell = is_shell or os.path.basename(word) in _SHELLS
        is_line = is_shell and bool(re.fullmatch(r"-[a-z]*c", word))


def _of_word(word: str, folder: str) -> Iterator[Word]:
    """Any word may be a program, since `time`, `env` and `srun` start others."""
    if not word:
        return
    if not word.startswith("-"):
        yield Word(os.path.join(folder, word))
    elif re.fullmatch(r"-[a-zA-Z][^=]*\.\w+", word):  # as in -fprogram.awk
        yield Word(os.path.join(folder, word[2:]))
    if "=" in word:  # as in --input=in.nml
        yield from _of_word(word.partition("=")[2], folder)
    elif os.sep not in word and not word.startswith("-"):
        yield Word(word, "program")


def _tokens(line: str) -> list[str]:
    lexer = shlex.shlex(line.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:  # the shell knows more ways to quote
        return line.split()


def _expanded(token: str, env: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        name, default = found[1] or found[2], found[3]
        return env.get(name, found[0]) if default is None else env.get(name) or default

    return os.path.expanduser(_VARIABLE.sub(value, token))


def _of_shell(line: str, env: Mapping[str, str]) -> Iterator[Word]:
    folder, before = "", ""
    for token in _tokens(line):
        word = _expanded(token, env)
        if before == "-m":
            yield Word(os.path.join(folder, word.replace(".", os.sep) + ".py"))
        if before == "cd":
            folder = os.path.join(folder, word)
        elif re.fullmatch(r"[&;|]*>[>|]?", before):
            yield Word(os.path.join(folder, word), "log" if before.endswith(">>") else "output")
        elif re.fullmatch(r"-[a-z]*c", before) and " " in word:
            yield from (
                own if own.role == "program" else own._replace(path=os.path.join(folder, own.path))
                for own in _of_shell(word, env)
            )
        elif _VARIABLE.search(word) and re.search(r"\w", _VARIABLE.sub("", word)):
            # The line sets that variable itself, so it may stand for anything.
            yield Word(os.path.join(folder, _VARIABLE.sub("*", word)), "pattern")
        elif re.search(r"[*?[]", word):
            yield Word(os.path.join(folder, word), "pattern")
        elif word not in _SHELLS and not re.fullmatch(r"[();<>|&]+", word):
            yield from _of_word(word, folder)
        before = token
