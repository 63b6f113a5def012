"""The manual keeps up with the product."""

import ast
import dataclasses
import inspect
import re

import click
import pytest
from support import ROOT

import mpicluster
from mpicluster import MPICluster, batch, cli
from mpicluster.base.states import Cause, JobState
from mpicluster.cli.flags import cluster_flags
from mpicluster.jobs import snapshot
from mpicluster.manage import selection
from mpicluster.request import options

DOCS = ROOT / "docs"
PAGES = sorted([*DOCS.glob("*.md"), *ROOT.glob("examples/*/*.md"), *ROOT.glob("notebooks/*.ipynb")])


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
    listed = names_in(first_cells(section("Constructors") + section("Members of a cluster")))
    assert listed == {name for name in dir(MPICluster) if not name.startswith("_")}


def test_the_api_lists_every_public_name():
    listed = names_in(first_cells(section("Functions") + section("Exceptions")))
    assert listed | {"MPICluster"} == set(mpicluster.__all__)
    assert names_in(section("Functions")) >= set(selection.Stopped._fields)


def test_the_api_gives_each_parameter():
    text = prose(DOCS / "api.md")
    calls = re.findall(r"(?m)^\| `(MPICluster\.|mpicluster\.)?(\w+)\((.*?)\)`", text)
    assert len(calls) > 15
    for owner, name, listed in calls:
        function = getattr(mpicluster if owner == "mpicluster." else MPICluster, name)
        parameters = [key for key in inspect.signature(function).parameters if key != "self"]
        if "cpus_per_task" in parameters:  # the constructors' keywords have a table of their own
            parameters = [*(key for key in parameters if key in ("account", "queue")), "keywords"]
        assert re.findall(r"(?<![=\w])\w+", listed) == parameters, name


def test_the_api_lists_every_field_state_and_cause():
    records = (snapshot.Info, snapshot.Attempt, snapshot.PoolInfo, snapshot.Usage, snapshot.Tasks)
    fields = {field.name for record in records for field in dataclasses.fields(record)}
    words = {str(word) for word in (*snapshot.State, *JobState, *Cause)}
    assert (fields | words) - names_in(section("Info")) == set()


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
