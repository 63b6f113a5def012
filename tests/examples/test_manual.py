"""The manual keeps up with the product."""

import ast
import re
import typing
from pkgutil import resolve_name

import click
import pytest
import yaml
from support import ROOT, python

import mpicluster
from mpicluster import MPICluster, batch, cli, mpi
from mpicluster.cli.flags import cluster_flags
from mpicluster.manage import selection
from mpicluster.request import options

DOCS = ROOT / "docs"
PAGES = sorted(
    page
    for pattern in ("*.md", "docs/*.md", "examples/*/*.md", "notebooks/*.ipynb")
    for page in ROOT.glob(pattern)
)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def section(title):
    return prose(DOCS / "api.md").partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def names_in(text):
    """What each piece of code starts with."""
    return set(re.findall(r"`(?:MPICluster\.|mpicluster\.)?([\w ]+)[^`]*`", text))


def first_cells(text):
    return " ".join(re.findall(r"(?m)^\| (.*?) \|", text))


def test_the_api_lists_every_keyword_and_no_other():
    extras = {f"{name}_extra" for name in batch.names() if name != batch.LOCAL}
    keywords = options.CLUSTER_OPTIONS.keys() - {"extra"} | extras
    assert names_in(first_cells(section("Keywords"))) == keywords


def test_the_api_lists_every_member_and_no_other():
    cells = re.findall(r"(?m)^\| .*? \| (.*) \|", section("Clusters"))
    assert names_in(" ".join(cells)) == {name for name in dir(MPICluster) if name[0] != "_"}


def shown_from_docstrings():
    names = re.findall(r"(?m)^\.\. auto\w+:: ([\w.]+)", (DOCS / "api.md").read_text())
    return {resolve_name(name) for name in names}


def test_the_api_shows_every_public_name():
    public = {getattr(mpicluster, name) for name in mpicluster.__all__}
    assert {*public, mpi} - shown_from_docstrings() == set()


def records_in(kind):
    """The type itself if it is ours, and those in its fields."""
    for argument in typing.get_args(kind):
        yield from records_in(argument)
    if getattr(kind, "__module__", "").startswith("mpicluster."):
        yield kind
        for field in typing.get_type_hints(kind).values():
            yield from records_in(field)


def test_the_api_shows_every_record_that_a_user_gets():
    records = set(records_in(selection.Stopped))
    assert len(records) >= 10
    assert records - shown_from_docstrings() == set()


def test_the_citation_is_of_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == mpicluster.__version__


def test_the_api_lists_every_command_with_its_own_flags():
    def flags(command):
        return {max(param.opts, key=len) for param in command.params if param.opts[0][0] == "-"}

    keywords = flags(click.command()(cluster_flags(lambda: None)))
    commands = {name: cli.main.get_command(None, name) for name in cli.main.list_commands(None)}
    rows = re.findall(r"(?m)^\| `mpicluster (\w+)(.*?)`", section("Commands"))
    assert {name: set(re.findall(r"--[\w-]+", usage)) for name, usage in rows} == {
        name: flags(command) - (keywords if keywords <= flags(command) else set())
        for name, command in commands.items()
    }


def test_every_message_in_troubleshooting_is_in_the_source():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "mpicluster").rglob("*.py")]
    constants = [node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant]
    source = "\n".join(str(node.value) for node in constants)
    page = prose(DOCS / "troubleshooting.md").partition("## With no message")[0]
    messages = re.findall(r"`(.*?)`", first_cells(page))
    assert len(messages) > 40
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert [part for part in parts if part not in source] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("name", ["getting-started", "tasks", "mpi", "outcomes"])
def test_a_pages_examples_print_what_their_comments_say(name, local):
    """Its `python` blocks are one script. A block that cannot run as it stands is marked `py`."""
    script = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / f"{name}.md").read_text()))
    script = re.sub(r'MPICluster.slurm\("ab1234", "compute",? ?', "MPICluster.local(", script)
    promised = re.findall(r"(?m)^print\(.*\)  # (.*)", script)
    assert promised and python(script).stdout.splitlines() == promised
