import json
import subprocess
import sys
from pathlib import Path

import click
from click.testing import CliRunner
from support import cli, ended, onlooker, until

from mpicluster import MPICluster
from mpicluster.cli import main

SMALL = ["--cpus-per-task", 1, "--memory", "1G"]


def test_run_connects_a_bare_client_and_exits_with_the_scripts_status():
    Path("code").mkdir()
    Path("code/beside.py").write_text("def double(x): return 2 * x")
    Path("code/main.py").write_text(
        "import sys, distributed, beside, mpicluster\n"
        "print(distributed.Client().submit(beside.double, 21).result(), *sys.argv[1:])\n"
        "print(mpicluster.MPICluster.current().name)\n"
        "sys.exit(7)"
    )
    done = cli("run", "code/main.py", *SMALL, "--name", "mine", "--", "-x", "y", status=7)
    assert done.stdout == "42 -x y\nmine\n"
    assert MPICluster.list() == []


def test_start_list_status_logs_and_stop():
    name = "[red]<b>$(x)"
    assert (
        name in cli("start", *SMALL, "--name", name, "--job-extra", "echo hello", "--wait").stdout
    )
    (listed,) = json.loads(cli("list", "--json").stdout)
    assert (listed["name"], listed["state"], listed["workers"]) == (name, "running", 1)
    assert name in cli("list").stdout
    assert "running" in cli("status", name).stdout
    command = [sys.executable, "-m", "mpicluster", "logs", "-f", listed["workdir"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "hello\n"
        assert f"Stopped {name} (job {listed['job_id']})" in cli("stop", name).stdout
        assert "was stopped by `mpicluster stop`" in follower.communicate(timeout=60)[0]
    assert name not in cli("list").stdout
    assert "was stopped by" in cli("list", "--all").stdout


def test_a_terminal_gets_the_same_list_with_its_states_in_colour(local):
    local.start(name="[red]mine").close()
    coloured, plain = (
        CliRunner().invoke(main, ["list", "--all"], color=color).output for color in (True, False)
    )
    assert click.style("closed", fg="bright_black") in coloured
    assert click.unstyle(coloured) == plain
    assert "[red]mine" in plain


def test_mistakes_get_a_message_and_no_traceback():
    mistakes = {
        ("lsit",): "did you mean list",
        ("stop",): "Say what to stop",
        ("stop", "--here"): "not a task of a cluster",
        ("status",): "Cluster has not been created",
        ("run", "missing.py"): "There is no script missing.py",
        ("start", "--memory", "16"): "with a unit",
        ("start", "--system", "slrum"): "did you mean slurm",
        ("start", "missing.yaml"): "Cannot read the spec",
    }
    for arguments, words in mistakes.items():
        done = cli(*arguments, status=None)
        assert done.returncode
        assert words in done.stderr
        assert "Traceback" not in done.stderr


def test_a_terminated_run_closes_its_cluster():
    Path("main.py").write_text("import tasks; tasks.wait_for('never', 'started')")
    command = [sys.executable, "-m", "mpicluster", "run", "main.py", *map(str, SMALL)]
    with subprocess.Popen(command) as running:
        until(Path("started").exists)
        running.terminate()
    assert running.returncode == 143
    assert ended(onlooker()).reason.endswith("ran main.py, which exited with 143")
