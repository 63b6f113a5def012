"""What users pass to a constructor, to the command line and to Dask's configuration."""

import json
import pickle
from datetime import timedelta
from pathlib import Path

import dask.config
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from mpicluster import MPICluster, request
from mpicluster.base.units import GIB, YEAR
from mpicluster.cli import flags, main
from mpicluster.errors import InvalidOption, InvalidRequest
from mpicluster.request import Request, options

pytestmark = pytest.mark.usefixtures("no_site")


def build(**keywords):
    return request.build("slurm", options.parse(keywords, options.CLUSTER_OPTIONS, "slurm"))


def group(**keywords):
    return build(**keywords).pools["default"]


def script(*arguments, **keywords):
    return MPICluster.slurm(*arguments, submit=False, **keywords).job_script


def dry_run(*arguments, status=0):
    result = CliRunner().invoke(main, ["start", "--dry-run", "--system=slurm", *arguments])
    assert result.exit_code == status, result.output
    return result.output


# Values


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        *[({"nworkers": n}, {"nworkers": 2}) for n in (np.int64(2), 2.0, np.float32(2), " 2 ")],
        ({"tasks_max": "1_000"}, {"tasks_max": 1000}),
        ({"processes": "2.0"}, {"processes": 2}),
        ({"account": np.int64(1234)}, {"account": "1234"}),
        ({"cpus_per_task": range(1, 3)}, {"cpus_per_task": [1, 2]}),
        ({"cpus_per_task": 2 ** np.arange(2)}, {"cpus_per_task": [1, 2]}),
        ({"cpus_per_task": np.array(2)}, {"cpus_per_task": 2}),
        ({"memory": np.array(["1G", "2G"])}, {"memory": ("1G", "2G")}),
        ({"walltime": timedelta(hours=2)}, {"walltime": 120}),
        ({"grace": timedelta(minutes=1)}, {"grace": "60s"}),
        ({"grace": "never"}, {"grace": None}),
        ({"tls": np.False_}, {"tls": "no"}),
        ({"tags": {"b", "a"}}, {"tags": ["a", "b"]}),
        ({"python": Path("/opt/python")}, {"python": "/opt/python"}),
        ({"python": "env  'a b' python"}, {"python": ["env", "a b", "python"]}),
        ({"gpus": " gpu:a100 : 4"}, {"gpus": "a100:4"}),
        ({"gpus": "gpu:4"}, {"gpus": 4}),
        ({"launcher": "srun -n 2"}, {"launcher": ["srun", "-n", 2]}),
        ({"env": {"A": np.int8(1), "B": Path("/b")}}, {"env": {"A": "1", "B": "/b"}}),
        ({"job_extra": "a\r\nb"}, {"job_extra": ["a\nb", "", None]}),
    ],
)
def test_values_are_taken_in_the_types_that_people_have_them_in(typed, plain):
    assert json.dumps(build(**typed).to_fields()) == json.dumps(build(**plain).to_fields())


def test_none_leaves_a_keyword_at_its_default():
    keys = options.CLUSTER_OPTIONS.keys() - {"extra", "grace"} | {"slurm_extra"}
    assert build(**dict.fromkeys(keys)) == build()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"memory": 16}, 'memory: 16 is not an amount of memory with a unit, such as "16G"'),
        ({"memory": []}, "memory: needs at least one value"),
        ({"memory": {"1G", "2G"}}, "memory: takes a list, not a set"),
        ({"memory": iter(["1G"])}, "memory: takes a list, not an iterator"),
        ({"gpus": range(10**12)}, "gpus: takes at most 1000 values"),
        *[
            ({"gpus": text}, "is not a number, or a type and")
            for text in ("a100", "4:a100", "a b:1")
        ],
        ({"python": "env 'python"}, "python: No closing quotation"),
        ({"nworkers": [1, 2]}, "nworkers: must be a whole number"),
        *[({"nworkers": n}, "nworkers: must be a whole") for n in (2.5, -1, True, "1.000")],
        ({"nworkers": 10**12}, "nworkers: must be less than a billion"),
        ({"nworkers": 10**5000}, "nworkers: "),
        ({"cpus_per_task": 0}, "cpus_per_task: must be a whole number of at least 1"),
        ({"processes": "atuo"}, "did you mean auto?"),
        ({"processes": 4, "cpus_per_task": [8, 2]}, "processes=4 cannot share 2 CPUs"),
        ({"walltime": 10**9}, "walltime: must not be more than ten years"),
        ({"grace": 15}, "grace: 15 is not a time with a unit"),
        ({"tls": "maybe"}, "tls: must be true or false"),
        ({"head": "jobs"}, "did you mean job?"),
        *[({key: "a\nb"}, "holds a newline") for key in ("name", "account", "queue", "workdir")],
        ({"name": " "}, "name: must not be empty"),
        ({"env": ["A=1"]}, "env: must be a mapping"),
        ({"env": {"A B": 1}}, "'A B' is not the name of a variable"),
        ({"launcher": "srun 'x"}, "launcher: No closing quotation"),
        ({"template": "missing.j2"}, "template: cannot be read"),
        ({"template": "."}, "template: . is not a file"),
        ({"job_extra": ["--qos=long"]}, "is a directive; those go in"),
        ({"slurm_extra": "module load x"}, "shell lines go in job_extra"),
        ({"reuse": True}, "reuse: needs a name"),
        ({"nworker": 2}, "unknown keyword nworker; did you mean nworkers?"),
        ({"Memory": "1G"}, "did you mean memory?"),
        ({"slurm_extras": []}, "did you mean slurm_extra?"),
        ({"pbs_extra": []}, "pbs_extra is for system pbs, and this is slurm"),
        ({"cores": 4}, "cores is not our keyword: use cpus_per_task instead"),
        ({"cpus": 4}, "use cpus_per_task instead"),
        ({"job_extra_directives": []}, "use slurm_extra instead"),
        ({"local_directory": "/x"}, 'use env={"DASK_TEMPORARY_DIRECTORY": ...} instead'),
        ({"asynchronous": True}, "leave it out"),
        ({"pools": ["a"]}, "pools: must be a mapping"),
        ({"pools": {"a": 2}}, "pools.a: must be a mapping"),
        ({"pools": {"a/b": {}}}, "pools: 'a/b' is not a name"),
        (
            {"pools": {"a": {"memroy": "1G"}}},
            "pools.a: unknown keyword memroy; did you mean memory",
        ),
        ({"pools": {"a": {"grace": "1m"}}}, "only for the whole cluster"),
        ({"head_options": {"processes": 2}}, "only for workers"),
        ({"head_options": {"memory": ["1G", "2G"]}}, "head_options.memory: takes one value"),
        ({"head": "shared", "nworkers": 0}, 'use "job" or "here"'),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_before_anything_is_written(keywords, words, folder):
    with pytest.raises(InvalidRequest) as raised:
        MPICluster.slurm(**keywords)
    assert words in str(raised.value)
    assert not (folder / "home").exists()


SCALARS = st.sampled_from([None, True, 0, 2, -1, 2.5, "", "2", "1G", "5m", "job", "\0", b"x"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["memory", "walltime", "a", 1, None]), inner, max_size=2)
    ),
    max_leaves=3,
)


@given(st.lists(VALUES, min_size=1, max_size=2))
def test_any_value_for_any_keyword_is_refused_by_name_or_survives_the_record(values):
    for key in options.CLUSTER_OPTIONS:
        for value in values:
            try:
                wanted = build(**{key.replace("extra", "slurm_extra", key == "extra"): value})
            except InvalidOption as error:
                assert key in str(error)
            else:
                assert Request.from_fields(json.loads(json.dumps(wanted.to_fields())), "") == wanted


def test_an_error_keeps_its_place_when_it_comes_back_from_a_task():
    error = pickle.loads(pickle.dumps(InvalidOption("wrong", ("pools", "a"))))
    assert (str(error), error.path) == ("wrong", ("pools", "a"))


def test_a_relative_workdir_with_spaces_becomes_absolute(folder):
    assert MPICluster.slurm(workdir=Path("my runs"), submit=False).workdir == folder / "my runs"


# Ladders, the head and pools


def test_attempt_k_takes_the_kth_value_of_every_list_and_the_last_repeats():
    ladder = group(memory=["16G", "32G", "64G"], tasks_max=[100, 1], queue="q")
    rungs = [
        (rung.memory // GIB, rung.tasks_max, rung.queue) for rung in map(ladder.rung, range(4))
    ]
    assert rungs == [(16, 100, "q"), (32, 1, "q"), (64, 1, "q"), (64, 1, "q")]


@pytest.mark.parametrize(
    ("keywords", "retries", "head"),
    [
        ({}, 0, "shared"),
        ({"memory": "1G"}, 0, "shared"),
        ({"memory": ["1G"]}, 5, "job"),
        ({"memory": ["1G", "2G"]}, 5, "job"),
        ({"gpus": range(8)}, 7, "job"),
        ({"memory": ["1G", "2G"], "max_retries": 1}, 1, "job"),
        ({"max_retries": 2}, 2, "job"),
        ({"max_retries": 2, "head": "shared"}, 2, "shared"),
        ({"tasks_max": 3}, 0, "job"),
        ({"nworkers": 0}, 0, "job"),
        ({"pools": {"default": None}}, 0, "job"),
        ({"head_options": {"queue": "small"}}, 0, "job"),
        ({"head": "here"}, 0, "here"),
    ],
)
def test_retries_and_the_heads_place_follow_from_the_request(keywords, retries, head):
    wanted = build(**keywords)
    assert (wanted.pools["default"].max_retries, wanted.head) == (retries, head)
    assert (wanted.head_job is None) == (head == "shared")


def test_the_heads_job_is_small_and_outlasts_every_attempt():
    large = {"memory": "500G", "gpus": 4, "exclusive": True, "queue": ["a", "b"], "account": "x"}
    head = build(walltime=["1h", "10h"], max_retries=2, job_extra="module load", **large).head_job
    assert head.ladder == (request.Resources(1, 2 * GIB, (21 + 3) * 3600, "a"),)
    assert (head.exclusive, head.account, head.job_extra) == (False, "x", ("module load",))
    assert build(max_retries=10**8).head_job.rung(0).walltime == YEAR


def test_head_options_set_the_heads_job_alone():
    wanted = build(memory="9G", head_options={"memory": ["1G"], "walltime": "5m"})
    assert wanted.head_job.ladder == (request.Resources(1, GIB, 300),)
    assert (wanted.head_walltime_is_default, wanted.pools["default"].rung(0).memory) == (0, 9 * GIB)


def test_pools_inherit_what_they_do_not_set_and_the_head_borrows_from_the_first():
    first = {"nworkers": 8, "account": "x", "queue": "q"}
    wanted = build(memory=["1G", "2G"], pools={"simulate": first, "post": {"memory": "4G"}})
    assert wanted.pools == {
        "simulate": group(memory=["1G", "2G"], **first),
        "post": group(memory="4G"),
    }
    assert (wanted.head_job.account, wanted.head_job.rung(0).queue) == ("x", "q")


def test_a_full_request_survives_the_record():
    pools = {"a": {"memory": ["1G", None], "env": {"A": "é"}}, "b": {"processes": "auto"}}
    wanted = build(pools=pools, tags="t", after=[7], slurm_extra="-q x", grace=None, head="here")
    assert Request.from_fields(json.loads(json.dumps(wanted.to_fields())), "") == wanted


def test_differences_are_named_by_the_keywords_that_were_typed():
    assert build(memory="1G").differences(build(memory="1024M")) == []
    changed = build(memory="2G", slurm_extra="-q x", tls=False)
    assert build().differences(changed) == ["memory", "slurm_extra", "tls"]
    assert build().differences(build(pools={"a": {}})) == ["pools"]
    small = build(head="job", head_options={"memory": "1G"})
    assert build(head="job").differences(small) == ["head_options"]


# Dask's configuration


def configure(text):
    Path("dask").mkdir()
    Path("dask/site.yaml").write_text(text)
    return dask.config.set(dask.config.collect(dask.config.paths, env={}))


def test_configured_defaults_are_read_as_typed_and_give_way_to_keywords():
    text = "mpicluster:\n slurm: {account: 0123, queue: q, walltime: 12:00:00, cpus-per-task: 4}"
    with configure(text):
        for words in ("--account=0123", "--partition=q", "--time=12:00:00", "--cpus-per-task=4"):
            assert f"#SBATCH {words}\n" in script(None, None, walltime=None)
        assert "--account=mine\n" in script("mine")
        assert "--time=00:05:00\n" in script(walltime=5)
        assert MPICluster.local(submit=False)._record.request.pools["default"].account is None


def test_configured_minutes_are_not_mistaken_for_a_clock_elsewhere_in_the_file():
    with configure("other: 1:30\nmpicluster: {slurm: {walltime: 90}}"):
        assert "--time=01:30:00\n" in script()


def test_configured_head_options_apply_only_where_the_head_has_a_job():
    with dask.config.set({"mpicluster.slurm.head_options": {"queue": "small"}}):
        assert "--partition=large\n" in script(None, "large")
        head = script(None, "large", nworkers=0, head_options={"memory": "1G"})
    assert "--partition=small\n" in head and "--mem=1024M\n" in head


@pytest.mark.parametrize("section", [{"memroy": "1G"}, {"head_options": {"memory": 1}}, "compute"])
def test_a_mistake_in_the_configuration_says_that_it_is_there(section):
    with (
        dask.config.set({"mpicluster.slurm": section}),
        pytest.raises(InvalidRequest, match=r"In Dask's configuration, mpicluster\.slurm: "),
    ):
        script()


# The command line


def test_every_keyword_but_pools_has_a_flag():
    names = {flag.name for flag in flags.cluster_flags(lambda: None).__click_params__}
    assert options.CLUSTER_OPTIONS.keys() - names == {"extra", "pools", "resubmit", "submit"}
    assert "slurm_extra" in names


def test_flags_reach_the_script_and_one_value_is_no_ladder():
    text = dry_run(
        *("-A", "ab1234", "-p", "a,b", "--nworkers", "2", "--memory", "16G", "--walltime", "90"),
        *("--no-exclusive", "--env", "A=b=c,d", "--slurm-extra", "--qos=long"),
    )
    for line in ("--account=ab1234", "--partition=a,b", "--nodes=2", "--mem=16384M", "--qos=long"):
        assert f"#SBATCH {line}\n" in text
    assert "--time=01:30:00\n" in text and "export A=b=c,d\n" in text
    assert "#SBATCH --exclusive" not in text


def test_a_repeated_flag_or_commas_make_a_ladder():
    given = flags.keywords({"memory": ("1G,2G", "4G"), "queue": ("a,b", "c"), "tls": None})
    assert given == {"memory": ["1G", "2G", "4G"], "queue": ("a,b", "c")}


def test_a_wrong_flag_value_is_one_line_and_no_traceback():
    assert dry_run("--memory", "16", status=1).startswith("Error: memory: '16' is not an amount")
    assert "--env takes KEY=VALUE" in dry_run("--env", "A", status=2)
