"""`--ssh`, with an ssh that stays on this machine. tests/real/laptop has a real one."""

import json
import os
import platform
import signal
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, fake_command, until

from mpicluster import ClusterError
from mpicluster.remote.connecting import check_versions
from mpicluster.remote.hosts import Host
from mpicluster.remote.login import Login
from mpicluster.remote.marked_stream import MARK, MarkedStream
from mpicluster.remote.ssh import Ssh

HOST = "me@hpc-1.example"
PIECES = [*" \t\n\r'\"\\`$!#&;|<>(){}[]*?~=%-é\x01\x7f\udcff", "$(id)", "$HOME", "--", "a"]
WORDS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def there(*words, status=0):
    return cli("--ssh", HOST, *words, status=status)


def write(**files):
    for name, text in files.items():
        path = Path(f"{name.replace('_', '/').replace('INIT', '__init__')}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@settings(max_examples=12)
@given(words=st.lists(WORDS, min_size=8, max_size=30))
def test_words_stay_text(centre, words):
    with closing(Login(Host(HOST, centre.echo), Ssh(HOST), words)) as login:
        assert json.loads(b"".join(login.output()))[1] == words
        assert login.status() == 0


@given(
    st.lists(st.sampled_from([b"a", b"\x1e", b"\x1empi", b"\n"])).map(b"".join), st.integers(1, 30)
)
def test_the_output_is_found_however_it_is_cut_up(output, size):
    whole = MARK.encode().join([b"banner", output, b"0"])
    stream = MarkedStream(whole[start : start + size] for start in range(0, len(whole), size))
    assert [b"".join(stream.part()) for _ in range(3)] == [b"banner", output, b"0"]


def test_a_command_that_only_the_centre_knows_is_passed_on(centre):
    assert json.loads(there("new", "--flag", "--help").stdout)[1] == ["new", "--flag", "--help"]


def test_a_missing_mpicluster_says_how_to_configure_it(centre):
    centre.configure(command="no-such-module load python && mpicluster")
    assert "command: module load" in there("list", status=1).stderr


def test_a_misspelt_setting_is_refused(centre):
    centre.configure(comand="mpicluster")
    assert "did you mean command" in there("list", status=1).stderr


def test_a_failed_login_has_the_status_and_the_words_of_ssh(centre, monkeypatch):
    fake_command(monkeypatch, "ssh", "echo No route to host >&2; exit 255")
    assert "No route to host" in there("list", status=255).stderr


def test_run_takes_its_spec_and_the_modules_that_its_script_imports(centre, folder, monkeypatch):
    write(
        main="import json, helper\ndef f():\n from pkg.a import x", helper="import far", unused=""
    )
    write(pkg_INIT="", pkg_a="from . import b", pkg_b="", pkg_plugin="", lib_far="")
    Path("my.yaml").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(folder / "lib"))
    done = there("run", "--new=1", "my.yaml", folder / "main.py", "--", "unused.py")
    words = ["run", "--new=1", "my.yaml", "main.py", "--", "unused.py"]
    assert json.loads(done.stdout) == [str(centre.copy), words]
    package = {f"pkg/{name}.py" for name in ("__init__", "a", "b", "plugin")}
    assert centre.files() == {"my.yaml", "main.py", "helper.py", "far.py", *package}


def test_a_module_that_was_deleted_goes_there_too_but_results_stay(centre):
    write(main="import helper", helper="")
    there("run", "main.py")
    (centre.copy / "result").touch()
    os.remove("helper.py")
    there("run", "main.py")
    assert centre.files() == {"main.py", "result"}


def test_an_earlier_copy_is_renewed_by_a_command_that_does_not_name_it(centre):
    write(model="K = 1")
    there("run", "model.py")
    write(model="K = 2")
    Path("jobs").write_text("python model.py")
    assert "Killed" not in there("run", "--commands=jobs").stderr
    assert "K = 2" in (centre.copy / "model.py").read_text()


def test_a_file_of_commands_goes_to_the_configured_folder(centre, folder):
    Path("my lines").write_text("true")
    centre.configure(command=centre.echo, folder="$HOME/it's `here`")
    cwd, words = json.loads(there("run", f"--commands={folder}/my lines").stdout)
    assert (cwd, words) == (f"{centre.home}/it's `here`{folder}", ["run", "--commands=my lines"])
    assert Path(cwd, "my lines").read_text() == "true"


def test_nothing_runs_unless_its_files_have_arrived(centre):
    assert "Cannot copy typo.py" in there("run", "typo.py", status=1).stderr
    centre.configure(command=centre.echo, folder="$NOT_SET/runs")
    done = there("run", "tasks.py", status=1)
    assert (done.stdout, "nothing was run" in done.stderr) == ("", True)


def test_a_command_does_not_outlive_the_laptops(centre):
    centre.configure(command="""sh -c 'trap "touch ~/hung-up; exit" HUP; echo; sleep 60 & wait'""")
    command = [sys.executable, "-m", "mpicluster", "--ssh", HOST, "logs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    until((centre.home / "hung-up").exists)


def test_an_mpicluster_with_no_tunnels_is_named_as_the_cause(centre):
    centre.configure(command="sh -c 'echo No such command >&2; exit 2'")
    assert "too old" in there("dashboard", status=1).stderr


def test_a_cluster_that_is_not_there_is_not_found(centre):
    centre.configure(command=f"{sys.executable} -m mpicluster")
    assert "None is named 'era5'" in there("dashboard", "era5", status=1).stderr


@pytest.mark.parametrize(
    ("other", "advice"), [({"python": "3.9.1"}, "--python 3.9 "), ({"dask": "1.0"}, "dask==1.0")]
)
def test_other_versions_are_refused_with_the_command_for_the_same(other, advice):
    major, minor, _ = platform.python_version_tuple()
    ours = {name: version(name) for name in ("dask", "distributed")}
    ours["python"] = f"{major}.{minor}.99.final.0"
    check_versions(ours, "era5")
    with pytest.raises(ClusterError, match=advice):
        check_versions(ours | other, "era5")
