"""The faults that the test site cannot be made to show: firewalls, fabrics and other versions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicluster import request
from mpicluster.base.records import to_json
from mpicluster.doctor import checks, ranks
from mpicluster.doctor.findings import Findings, Imports, Survey, World
from mpicluster.doctor.listener import Listener, try_each
from mpicluster.manage import creation, site_rules
from mpicluster.net import keys
from mpicluster.store.formats import Endpoint

OURS = {"Python": "3.11.7", "mpicluster": "1", "dask": "2", "distributed": "2", "tornado": "6.4"}
BLOCKED = "10.1.0.1 (ib0): timed out"


def findings(**second_node):
    node = {
        "python": "/env/bin/python",
        "versions": OURS,
        "interfaces": {"ib0": "10.1.0.1", "eth0": "10.0.0.1"},
        "to_head": {"ib0": None, "eth0": None},
        "to_login": {"eth0": None},
    }
    return Findings(
        endpoints=[Endpoint(name, host, 1) for name, host in node["interfaces"].items()],
        nodes={"a": Survey("a", **node), "b": Survey("b", **node | second_node)},
        imports={"a": Imports("a", 1)},
    )


@pytest.mark.parametrize(
    ("name", "version", "result"),
    [
        ("Python", "3.11.7", "ok"),
        ("Python", "3.11.9", "warning"),
        ("Python", "3.12.0", "FAILED"),
        ("tornado", "6.5", "warning"),
        ("distributed", None, "FAILED"),
    ],
)
def test_only_versions_that_break_the_protocol_fail(name, version, result):
    check = checks.python(findings(versions=OURS | {name: version}), OURS)
    assert check.result == result
    if result != "ok":
        assert check.evidence == [f"{name} is {OURS[name]} here, and {version or 'missing'} on b"]


def test_a_blocked_fabric_gets_the_interface_that_works():
    check = checks.interfaces(findings(to_head={"ib0": BLOCKED, "eth0": None}), None)
    assert (check.result, check.evidence) == ("FAILED", [f"b to {BLOCKED}"])
    assert "--interface eth0" in check.remedy


def test_a_fabric_that_one_node_lacks_is_passed_over():
    found = findings(interfaces={"eth0": "10.0.0.2"}, to_head={"ib0": BLOCKED, "eth0": None})
    check = checks.interfaces(found, None)
    assert (check.result, "over eth0" in check.summary) == ("ok", True)


@pytest.mark.parametrize(
    ("head", "results"),
    [
        ("shared", ["FAILED", "warning", "warning"]),
        ("job", ["FAILED", "warning", "FAILED"]),
        ("here", ["warning", "FAILED", "warning"]),
    ],
)
def test_a_closed_way_fails_only_where_the_head_needs_it(head, results):
    found = findings(to_login={"eth0": BLOCKED})
    found.errors["submitting"] = "denied"
    made = [
        checks.client({"ib0": BLOCKED}, head),
        checks.way_back(found, head),
        checks.submitting(found, head),
    ]
    assert [check.result for check in made] == results
    assert all(check.remedy and check.evidence for check in made)


def test_the_node_that_lacks_a_folder_is_named():
    hidden = checks.workdir(findings(workdir="is not seen from"), "/work", "/here")
    assert (hidden.result, hidden.summary) == ("FAILED", "/work is not seen from b")
    blind = checks.workdir(findings(sees_cwd=False), "/work", "/here")
    assert (blind.result, "/here, is not seen from b" in blind.summary) == ("warning", True)


@given(st.lists(st.text()), st.sampled_from(["", "0: ", "[1,0]<stdout>:"]))
def test_an_answer_is_found_among_a_launchers_own_output(noise, prefix):
    lines = [*noise, prefix + ranks.MARK + to_json(World("a", 2)), ranks.MARK + '{"cut', *noise]
    assert ranks.answers(lines) == [World("a", 2)]


def test_the_listener_counts_as_reached_only_with_its_key_and_while_it_is_open(folder):
    own, other = (
        creation.plan(site_rules.fit(request.build("local", {}), {}), folder) for _ in range(2)
    )
    for launch in (own, other):
        launch.record.folder.mkdir()
        keys.create(launch.record.folder)
    listener = Listener(own)
    assert "certificate" in try_each(other.record, listener.endpoints)["lo"]
    assert try_each(own.record, listener.endpoints) == {"lo": None}
    listener.close()
    assert "refused" in try_each(own.record, listener.endpoints)["lo"]
