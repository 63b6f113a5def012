"""The parsers. No reply here is recorded: each is made up, in the form of the page that it names,
from the IBM Spectrum LSF 10.1 Command Reference or from Administering IBM Spectrum LSF."""

import itertools
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicluster import ClusterError, InvalidRequest
from mpicluster.batch import Job, Mpi
from mpicluster.batch.dependents import Waiting, find_dependents
from mpicluster.batch.runner import Reply
from mpicluster.batch.systems import lsf
from mpicluster.errors import Unanswered

# "bhist", option -l: lines break anywhere, and go on after 21 spaces.
HISTORY = """
Job <4711>, Job Name <old>, User <u>, Project <default>, Command <sleep 1>
Mon Mar  2 09:00:00: Submitted from host <hostA>, to Queue <normal>, CWD <$HOME>;
Mon Mar  2 09:01:00: Done successfully. The CPU time used is 0.1 seconds;
------------------------------------------------------------------------------

Job <4711>, Job Name <era5>, User <u>, Command <echo TERM_OWNER: x>, Job Descr
                     iption <job0-1f3a
                     9c>
Tue May  6 15:45:10: Submitted from host <hostA>, to Queue <normal>, CWD </w>;
Tue May  6 16:45:20: Exited with exit code 140. The CPU time used is 9.0 seconds;
Tue May  6 16:45:20: Completed <exit>; TERM_RUN
                     LIMIT: job killed after reaching LSF run time limit;
"""


# The states of "bjobs", and "Termination reasons displayed by bacct, bhist, and bjobs".
@pytest.mark.parametrize(
    ("word", "reason", "state", "cause"),
    [
        *[(word, "", "queued", None) for word in ("PEND", "PSUSP", "PROV", "WAIT")],
        *[(word, "", "running", None) for word in ("RUN", "USUSP", "SSUSP")],
        ("UNKWN", "", "unknown", None),
        ("NEW", "", "unknown", None),
        ("ZOMBI", "", "ended", "node failure"),
        ("DONE", "", "ended", "finished"),
        ("EXIT", "", "ended", "crash"),
        ("EXIT", "TERM_EXTERNAL_SIGNAL: job killed by a signal external to LSF", "ended", "crash"),
        ("EXIT", "TERM_MEMLIMIT: job killed after reaching", "ended", "out of memory"),
        ("EXIT", "TERM_RUNLIMIT: job killed after reaching", "ended", "walltime"),
        ("EXIT", "TERM_OWNER: job killed by owner", "ended", "cancelled"),
        ("EXIT", "TERM_FORCE_ADMIN: job killed by root", "ended", "cancelled"),
        ("EXIT", "TERM_PREEMPT: job killed after preemption", "ended", "preempted"),
        ("EXIT", "TERM_CWD_NOTEXIST: current working directory", "ended", "could not start"),
    ],
)
def test_each_documented_state_has_its_meaning(word, reason, state, cause):
    seen = lsf.parse_state({"STAT": word, "EXIT_REASON": reason})
    assert (seen.state, seen.cause) == (state, cause)


def test_unknown_ids_are_gone_whatever_the_exit_status():
    # "bjobs -json", and LSB_BJOBS_CONSISTENT_EXIT_CODE in lsf.conf.
    records = [{"JOBID": "1", "STAT": "RUN"}, {"JOBID": "2", "ERROR": "Job <2> is not found"}]
    out = "Cannot connect to LSF. Please wait ...\n" + json.dumps({"RECORDS": records})
    assert lsf.parse_jobs(Reply(255, out, "")) == records[:1]
    assert lsf.parse_jobs(Reply(255, "", "Job <2> is not found\n")) == []
    assert lsf.parse_jobs(Reply(0, "No job found\n", "")) == []


@given(st.text(max_size=40), st.sampled_from(["", "LSF is down. Please wait ...", '{"RECORDS":[']))
def test_a_reply_that_makes_no_sense_never_means_that_the_jobs_are_gone(noise, start):
    with pytest.raises(Unanswered):
        lsf.parse_jobs(Reply(0, start + noise, ""))


def test_history_is_that_of_the_job_with_our_token():
    assert lsf.parse_history(HISTORY, "job0-1f3a9c").cause == "walltime"
    assert lsf.parse_history(HISTORY, "<old>").cause == "finished"
    assert lsf.parse_history(HISTORY, "job0-other") is None


# "bsub -w", and "Dependency conditions".
@pytest.mark.parametrize(
    ("expression", "doomed", "left"),
    [
        ("1", True, False),
        ("done(1) && ended(2)", True, False),
        ("exit(1, >2)", True, False),
        ("numdone(1, *)", True, False),
        ("ended(1[*])", True, False),
        ('done("one")', True, False),
        ("done('a || b') && (started( one ))", True, False),
        ("done(1) || exit(1)", True, False),
        ("done(1) || done(2)", False, True),
        ("done(2) && (done(1) || !done(3))", False, True),
        ("!done(1)", False, False),
        ('done(11) && done("1")', False, False),
    ],
)
def test_a_dependent_is_doomed_only_if_it_needs_our_job(expression, doomed, left):
    needs = lsf.parse_dependency(expression, lambda name: {"1"} if name == "one" else set())
    found = find_dependents(["1"], [Waiting("9", *needs)])
    assert (bool(found.doomed), bool(found.left)) == (doomed, left)


EXPRESSIONS = st.recursive(
    st.sampled_from("123").map("done({})".format),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["&&", "||"]), inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["&&", "||"]), inner)
        | inner.map("!({})".format)
    ),
    max_leaves=6,
)


@given(EXPRESSIONS, st.sets(st.sampled_from([1, 2, 3])))
def test_a_job_that_could_run_without_ours_is_never_doomed(expression, ours):
    waiting = Waiting("9", *lsf.parse_dependency(expression, lambda _: set()))
    code = expression.replace("&&", "and").replace("||", "or").replace("!", "not ")
    could_run = any(
        eval(code, {"done": (set(done) - ours).__contains__})
        for done in itertools.product([0, 1], [0, 2], [0, 3])
    )
    assert not (could_run and find_dependents(list(map(str, ours)), [waiting]).doomed)


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1))
def test_a_value_stays_one_word_or_is_refused(value):
    assert shlex.split(lsf.legal_name(value)) == [lsf.legal_name(value)]
    try:
        assert shlex.split(lsf.quote("account", value), comments=True) == [value]
    except InvalidRequest:
        assert set(value) & set("\"'\\$`") or value.startswith("-")


@given(st.integers(1, 2**42), st.integers(1, 10**7))
def test_memory_and_walltime_are_rounded_up_to_lsfs_units(memory, walltime):
    lines = lsf.SYSTEM.own_directives(Job("", None, "x", memory=memory, walltime=walltime))
    values = dict(line.split(" ", 1) for line in lines if " " in line)
    hours, minutes = map(int, values["-W"].split(":"))
    assert 0 <= 3600 * hours + 60 * minutes - walltime < 60
    assert 0 <= lsf.parse_size(values["-M"], "KB") - memory < 2**20


def test_the_launcher_starts_one_rank_on_each_granted_host(monkeypatch):
    # "Environment variables set for job execution" in the Configuration Reference.
    monkeypatch.setenv("LSB_MCPU_HOSTS", "hostA 4 hostB 4 ")

    def command(vendor, nodes=2):
        mpi = Mpi(vendor, "4", "mpiexec", False)
        return " ".join(lsf.SYSTEM.launcher(Job("", None, "x", nodes=nodes), mpi).command)

    assert command("MPICH") == "mpiexec -n 2 -launcher lsf -ppn 1 -hosts hostA,hostB"
    assert command("Open MPI") == "mpiexec -n 2 --map-by node --bind-to none"
    with pytest.raises(ClusterError, match="granted hostA, hostB, not 3 nodes"):
        command("MPICH", nodes=3)
