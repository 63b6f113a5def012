"""The parsers, and the choice of a parallel environment. These need no Grid Engine."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fake_command
from systems import output

from mpicluster import InvalidRequest, MPICluster
from mpicluster.base.units import format_hms
from mpicluster.batch import Job, directives, runner
from mpicluster.batch.systems.gridengine import (
    SYSTEM,
    gridengine_replies,
    gridengine_requests,
    gridengine_resources,
)
from mpicluster.batch.systems.gridengine.gridengine_resources import Host, Offer
from mpicluster.errors import Unanswered

TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1)
RULES = ["$pe_slots", "$fill_up", "$round_robin", "1", "2", "4"]


@given(TEXT | st.sampled_from(["none", "ALL", "Template"]))
def test_every_name_is_made_legal_and_a_legal_one_is_kept(name):
    legal = gridengine_requests.legal_name(name)
    assert re.fullmatch(r"""[^\d\s/:'"\\[\]{}|()@%,*?#-][^\s/:'"\\[\]{}|()@%,*?#]*""", legal)
    assert legal.isascii()
    assert legal.upper() not in ("NONE", "ALL", "TEMPLATE")
    assert gridengine_requests.legal_name(legal)[:200] == legal[:200]


@given(TEXT)
def test_an_account_stays_one_word_or_is_refused(account):
    try:
        lines = SYSTEM.own_directives(Job("", None, "x", account=account))
    except InvalidRequest:
        assert re.search(r"""[\s#"'\\]|^-""", account)
    else:
        assert dict(gridengine_requests.settings(" ".join(lines)))["-A"] == account


@given(st.integers(1, 10**7))
def test_times_and_sizes_are_read_in_grid_engines_units(number):
    assert directives.seconds(format_hms(number)) == directives.seconds(str(number)) == number
    sizes = [gridengine_resources.parse_size(f"{number}{unit}") for unit in ("", "k", "M", "g")]
    assert sizes == [number, number * 1000, number * 2**20, number * 10**9]


@pytest.mark.parametrize(
    ("letters", "state"),
    [
        *[(letters, "queued") for letters in ("qw", "hqw", "Rq", "hRq", "Eqw", "Ehqw")],
        *[(letters, "running") for letters in ("t", "r", "Rr", "hr", "s", "S", "T")],
        *[(letters, "ending") for letters in ("dr", "dt", "dS")],
        ("?", "unknown"),
    ],
)
def test_each_state_has_its_meaning(letters, state):
    seen = gridengine_replies.parse_state(letters, {})
    assert (seen.state, seen.never_starts) == (state, letters.startswith("E"))


@given(st.lists(st.tuples(st.integers(1, 9999999), TEXT.map(str.strip).filter(bool)), max_size=3))
def test_details_are_read_whatever_a_path_holds(rows):
    out = "".join(
        f"{'=' * 62}\njob_number:                 {id}\ncwd:                        /{path}\n"
        f"scheduling info:            one\n{' ' * 28}two\n"
        for id, path in rows
    )
    assert gridengine_replies.parse_records(out) == [
        {"job_number": str(id), "cwd": f"/{path}", "scheduling info": "one\ntwo"}
        for id, path in rows
    ]


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")))
@settings(max_examples=30)
def test_a_variable_arrives_as_it_was_unless_it_describes_the_submitters_job(value):
    env = {"ODD": value, "JOB_ID": "7", "PE_HOSTFILE": "x", "BASH_FUNC_f%%": "() { :; }"}
    script = (
        runner.exports(env, gridengine_requests.OWN_VARIABLES)
        + 'printf %s "[$ODD$JOB_ID$PE_HOSTFILE]"'
    )
    assert output("env", "-i", "bash", "-e", stdin=script) == f"[{value}]"


def allocate(rule, hosts, slots):
    """What sge_pe(5) says that an idle cluster grants on each host."""
    if rule == "$pe_slots":
        return [slots]
    if rule.isdigit():
        return [int(rule)] * (slots // int(rule))
    places = [(k, host.name) for host in hosts for k in range(host.slots)]
    taken = [name for _, name in (sorted(places) if rule == "$round_robin" else places)[:slots]]
    return [taken.count(name) for name in dict.fromkeys(taken)]


@given(
    st.lists(st.sampled_from(RULES), unique=True),
    st.lists(st.sampled_from([2, 4, 8]), max_size=5),
    st.integers(1, 4),
    st.none() | st.integers(1, 8),
)
def test_a_layout_gives_exactly_the_nodes_with_enough_slots_on_each(rules, sizes, nodes, cpus):
    hosts = [Host(f"n{k}", size, size, None) for k, size in enumerate(sizes)]
    layout = gridengine_resources.choose_layout(
        [Offer(rule, rule, hosts) for rule in rules], nodes, cpus
    )
    if layout is None:
        able = [size for size in sizes if cpus and size >= cpus]
        assert "$round_robin" not in rules or len(able) < nodes
        return
    allowed = [host for host in hosts if host.name in layout.hosts] or hosts
    assert allocate(layout.environment, allowed, nodes * layout.slots) == [layout.slots] * nodes
    assert layout.slots >= cpus if cpus else layout.slots in sizes


def test_hosts_are_named_only_as_a_last_resort_and_then_the_emptiest():
    hosts = [Host("busy", 8, 1, None), Host("down", 8, -1, None), Host("idle", 8, 8, None)]
    spread, fixed = Offer("mpi", "$round_robin", hosts), Offer("pairs", "2", hosts)
    assert gridengine_resources.choose_layout([spread, fixed], 2, 2) == (2, "pairs", ())
    assert gridengine_resources.choose_layout([spread], 2, 2) == (2, "mpi", ("idle", "busy"))


def test_the_users_directives_replace_ours_but_holds_and_soft_requests_add_to_them():
    extra = ("-l arch=x,h_rt=60", "-hold_jid 5", "-ac a=b", "-soft -q fast.q", "-P other")
    job = Job("t", None, "x", "label", "all.q", cpus=1, after=("4",), extra=extra, skip=("notify",))
    ours = [line.removeprefix("#$ ") for line in SYSTEM.directives(job)[: -len(extra)]]
    assert {"-q all.q", "-hold_jid 4", "-ac mpicluster=t"} <= set(ours)
    assert not [line for line in ours if re.match("-l h_rt|-A|-notify", line)]


@pytest.mark.parametrize(
    "reply",
    [
        "echo 'error: unable to contact qmaster using port 6444' >&2; exit 1",
        "echo '<comunication_error><AN_text>unable to send</AN_text></comunication_error>'",
        "echo '<job_info><queue_info>'",
        "[ $1 = -j ] || echo '<job_info/>'",
    ],
)
def test_a_broken_reply_never_means_that_the_jobs_are_gone(monkeypatch, reply):
    fake_command(monkeypatch, "qstat", reply)
    with pytest.raises(Unanswered):
        SYSTEM.poll(["1"])


def test_without_an_answer_a_script_is_guessed_but_never_submitted(monkeypatch, capsys, folder):
    for name in ("qconf", "qstat"):
        fake_command(monkeypatch, name, "echo 'unable to contact qmaster' >&2; exit 1")
    fake_command(monkeypatch, "qsub", "touch submitted")
    script = MPICluster.gridengine(nworkers=2, cpus_per_task=3, submit=False).job_script
    assert "#$ -pe mpi 6" in script
    assert "only guesses" in capsys.readouterr().err
    (guessed,) = SYSTEM.fit([Job("t", folder, "x", nodes=2)])
    with pytest.raises(Unanswered, match="unable to contact qmaster"):
        SYSTEM.submit(guessed, folder / "job.sh")
    assert not (folder / "submitted").exists()
