"""The scripts of docs/recipes.md run as they stand, but for the cluster's keywords."""

import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from support import PATIENCE, ROOT, ended, onlooker, until

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
}


def recipe(title, language="python"):
    page = (ROOT / "docs/recipes.md").read_text()
    section = page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    (code,) = re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
    return code


def output_of(script, system):
    script = script.replace("MPICluster.slurm", f"MPICluster.{system.name}")
    script = script.replace('"ab1234", "compute"', f"**{system.keywords}")
    script = script.replace('{"account": "ab1234", "queue": "compute"}', str(system.keywords))
    Path("recipe.py").write_text(script)
    printed = subprocess.check_output([sys.executable, "recipe.py"], text=True, timeout=PATIENCE)
    info = ended(onlooker())
    assert (info.state, info.tasks.done > 0) == ("closed", True)
    return printed


@pytest.fixture
def prefect_server(slurm, need, folder, monkeypatch):
    """The page's server, on the site's login host."""
    need("prefect", find_spec("prefect_dask"))
    monkeypatch.setenv("PREFECT_HOME", str(folder / "prefect"))
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    script = recipe("Prefect", "sh") + "env -0 >environment"
    subprocess.run(["bash", "-ec", script], check=True)
    try:
        for variable in Path("environment").read_text().split("\0"):
            if variable.startswith("PREFECT_"):
                monkeypatch.setenv(*variable.split("=", 1))
        until(lambda: listens(os.uname().nodename, 4200))
        yield
    finally:
        subprocess.run(["prefect", "server", "stop"], check=True)


def listens(host, port):
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0


def test_joblib(local):
    local.keywords |= {"cpus_per_task": 2}  # with one, joblib computes in the script's own process
    assert output_of(recipe("joblib"), local) == "285\n"


def test_optuna(local):
    assert output_of(recipe("Optuna"), local).startswith("20 {'x': ")


@pytest.mark.long
def test_prefect(prefect_server, slurm):
    """Both forms share a process, as Prefect takes long to start."""
    settings = yaml.safe_load(recipe("Prefect", "yaml"))
    by_name = f"print(DaskTaskRunner(**{settings}).resolved_cluster_class == MPICluster.slurm)"
    assert output_of(recipe("Prefect") + by_name, slurm) == "285\nTrue\n"
