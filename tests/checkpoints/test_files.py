"""The files that a call read count, and those that it changed do not."""

import functools
import glob
import importlib.util
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pandas
import pytest
import tasks
from hypothesis import given
from hypothesis import strategies as st
from support import until

from mpicluster import checkpoint, mpi
from mpicluster.checkpoints import command_lines, file_states


def sh(line, **keywords):
    return subprocess.run(line, shell=True, check=True, capture_output=True, **keywords).stdout


def in_thread(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path(path).read_text).result()


def after_chdir():
    os.chdir("run")
    try:
        return Path("in.nml").read_text()
    finally:
        os.chdir("..")


@pytest.fixture(autouse=True)
def deck(folder):
    Path("run").mkdir()
    Path("run/model").write_text("#!/bin/sh\ncat in.nml\n")
    Path("run/model").chmod(0o755)
    (path := Path("run/in.nml")).write_text("1")
    return path


NAMED = {"deck": "run/in.nml"}
READERS = {
    "open": lambda: Path("run", "in.nml").read_text(),
    "thread": lambda: in_thread("run/in.nml"),
    "chdir": after_chdir,
    "value": lambda: sh("./model", cwd="run") + NAMED["deck"][:0].encode(),
    "argv": lambda: subprocess.check_output(["./model", "in.nml"], cwd="run"),
    "option": lambda: subprocess.check_output(["./model", "--input=in.nml"], cwd="run"),
    "shell": lambda: sh("cd run && ./model <in.nml | cat"),
    "variable": lambda: sh('cat "$CASE/in.nml"', env=os.environ | {"CASE": "run"}),
    "default": lambda: sh("cat ${CASE:-run}/in.nml"),
    "pattern": lambda: sh("cat run/*.nml"),
    "system": lambda: os.system("grep -q 1 run/in.nml"),
    "mpi.run": lambda: mpi.run(["./model", "in.nml"], ranks=1, cwd="run").stdout,
    "mpi.function": mpi.function(lambda: Path("run", "in.nml").read_text(), ranks=2),
    "inner": lambda: checkpoint(lambda: Path("run", "in.nml").read_text(), "inner")(),
}


@pytest.mark.parametrize("way", READERS)
def test_an_input_counts_by_its_content_however_it_is_read(way, deck, said):
    member = checkpoint(READERS[way], "done")
    first = member()
    member.forget()
    member()  # now with whatever the first call has left warm
    deck.write_text("1")
    assert member.is_stored()
    deck.write_text("2")
    assert not member.is_stored()
    assert member() != first
    assert any(text.endswith("computed again: run/in.nml changed") for text in said())


def test_only_the_member_whose_input_was_edited_runs_again():
    member = checkpoint(lambda path: sh(f"cat {path}"), "done")
    paths = [Path(name) for name in "abc"]
    for path in paths:
        path.write_text("1")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(member, paths))
    paths[1].write_text("2")
    assert [member.is_stored(path) for path in paths] == [True, False, True]


def test_the_program_counts_also_on_the_path(monkeypatch):
    member = checkpoint(lambda: subprocess.check_output(["model"], cwd="run"), "done")
    monkeypatch.setenv("PATH", f"{os.path.abspath('run')}:{os.environ['PATH']}")
    member()
    shutil.copytree("run", "newer")
    monkeypatch.setenv("PATH", f"{os.path.abspath('newer')}:{os.environ['PATH']}")
    assert member.is_stored()
    Path("newer/model").write_text("#!/bin/sh\necho newer\n")
    assert member() == b"newer\n"


def test_a_file_behind_an_lru_cache_counts_for_every_call(deck):
    load = functools.cache(lambda: int(Path("run", "in.nml").read_text()))
    load()
    member = checkpoint(lambda number: number * load(), "done")
    assert [member(1), member(2)] == [1, 2]
    deck.write_text("5")
    assert [member(2), member(1)] == [10, 5]


def test_a_file_that_was_looked_for_in_vain_counts_once_it_is_there():
    member = checkpoint(lambda path: os.path.exists(path), "done")
    assert not member("override")
    Path("override").touch()
    assert member("override")


@pytest.mark.parametrize(
    "listing",
    [
        lambda: glob.glob("run/*.nml"),
        lambda: list(Path("run").glob("*.nml")),
        lambda: list(Path(".").rglob("*.nml")),
        lambda: os.listdir("run"),
        lambda: list(Path("run").iterdir()),
    ],
)
def test_a_listing_counts(listing):
    member = checkpoint(listing, "done")
    before = member()
    assert member.is_stored()
    Path("run/more.nml").touch()
    assert len(member()) == len(before) + 1


def test_what_a_glob_does_not_match_does_not_count():
    member = checkpoint(lambda: glob.glob("run/*.nml") + list(Path("run").glob("*.nml")), "done")
    member()
    Path("run/plot.png").touch()
    assert member.is_stored()


def test_a_large_file_counts_by_size_and_time(deck):
    os.truncate(deck, file_states.SMALL + 1)
    member = checkpoint(os.path.getsize, "done")
    member(deck)
    assert member.is_stored(deck)
    os.utime(deck, (0, 0))
    assert not member.is_stored(deck)


@pytest.mark.parametrize(
    "append",
    [
        lambda log, number: tasks.note(log, number) and Path(log).read_text(),
        lambda log, number: sh(f"echo {number} >>{log}"),
        lambda log, number: sh(f"echo {number} | tee -a {log}"),
    ],
)
def test_a_log_that_all_members_append_to_makes_nothing_stale(append):
    member = checkpoint(append, "done")
    for number in [0, 1, 2] * 2:
        member("log", number)
    assert Path("log").read_text().split() == ["0", "1", "2"]


def test_a_deleted_output_is_made_again_only_if_an_argument_names_it():
    member = checkpoint(lambda out: sh(f"cp run/in.nml {out}; touch scratch"), "done")
    member("out.nc")
    os.unlink("scratch")
    assert member.is_stored("out.nc")
    os.unlink("out.nc")
    member("out.nc")
    assert Path("out.nc").exists()


def test_an_old_output_that_a_program_overwrites_is_no_input():
    Path("out.nc").write_text("left by an attempt that was cut short")
    member = checkpoint(lambda: subprocess.run(["cp", "run/in.nml", "out.nc"]).returncode, "done")
    member()
    assert member.is_stored()


def test_what_a_program_writes_and_python_reads_back_is_no_input():
    def run():
        subprocess.run(["awk", 'BEGIN { system("sleep 0.05"); print 7 > "found.out" }'])
        return Path("found.out").read_text()

    member = checkpoint(run, "done")
    member()
    os.unlink("found.out")
    assert member.is_stored()


@pytest.mark.parametrize(
    "read",
    [
        lambda: (Path("run/in.nml").read_text(), tasks.wait_for("go", "read")),
        lambda: sh("cat run/in.nml; touch read; until [ -e go ]; do sleep 0.02; done"),
    ],
)
def test_an_input_that_is_edited_while_the_call_runs_leaves_it_stale(read, deck, said):
    member = checkpoint(read, "done")
    (running := threading.Thread(target=member)).start()
    until(Path("read").exists)
    deck.write_text("2")
    Path("go").touch()
    running.join()
    assert "2" in str(member())
    assert "run/in.nml changed while it ran" in said()[0]
    assert member.is_stored()


@pytest.mark.parametrize(
    "inputs", ["run/in.nml", [Path("run")], "*/*.nml", lambda name: [f"{name}/in.nml"]]
)
def test_inputs_adds_what_a_program_finds_by_itself(inputs, deck):
    member = checkpoint(lambda name: sh("./model; touch out", cwd=name), "done", inputs=inputs)
    assert member("run") == b"1"
    assert member.is_stored("run")
    deck.write_text("2")
    assert member("run") == b"2"


def test_a_new_file_in_a_folder_of_inputs_counts_but_stored_results_do_not():
    member = checkpoint(abs, "done", inputs=".")
    member(1), member(2)
    assert member.is_stored(1)
    Path("run/forcing.nc").touch()
    assert not member.is_stored(1)


def test_inputs_that_match_nothing_are_named(said):
    checkpoint(abs, "done", inputs="typo/*.nml")(1)
    assert said() == ["checkpoint: typo/*.nml, in the inputs of abs, is no file"]


def test_a_copy_of_the_project_is_judged_by_its_own_files(monkeypatch):
    member = checkpoint(lambda: Path("in.nml").absolute().read_text(), "done")
    shutil.copytree("run", "copy")
    monkeypatch.chdir("run")
    member()
    monkeypatch.chdir("../copy")
    assert member.is_stored()
    Path("in.nml").write_text("2")
    assert member() == "2"


@given(st.text(st.sampled_from(list("ab $*'\"\\;&<>|(){}=-#\n~c"))))
def test_any_shell_line_gives_words(line):
    found = list(command_lines.words(["/bin/sh", "-c", f"./model in.nml; {line}"], {}))
    assert found[0].path == "./model"


@pytest.mark.parametrize(
    "patch",
    [
        lambda deck: deck.write_text(deck.read_text().replace("@", "x")),
        lambda deck: sh(f"sed -i s/@/x/ {deck}"),
    ],
)
def test_a_deck_that_the_call_patches_in_place_still_counts(patch, deck):
    member = checkpoint(lambda: (patch(Path("run/in.nml")), sh("./model", cwd="run"))[1], "done")
    deck.write_text("@1")
    assert member() == member() == b"x1"
    assert member.is_stored()
    deck.write_text("@2")
    assert member() == b"x2"


def test_a_counter_that_all_members_rewrite_makes_nothing_stale(deck):
    member = checkpoint(lambda _: deck.write_text(str(int(deck.read_text()) + 1)), "done")
    for number in [0, 1, 2] * 2:
        member(number)
    assert deck.read_text() == "4"


def test_undoing_an_edit_does_not_bring_back_a_result_whose_files_are_gone():
    member = checkpoint(lambda: sh("echo $K >out", env={"K": value}), "done")
    for value in "121":
        member()
        assert Path("out").read_text() == f"{value}\n"


def test_a_module_that_is_loaded_by_its_path_counts():
    def load():
        spec = importlib.util.spec_from_file_location("plugin", Path("run", "plugin.py"))
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.VALUE

    for text in ("1", "22"):
        Path("run/plugin.py").write_text(f"VALUE = {text}")
        assert checkpoint(load, "done")() == int(text)


def test_a_literal_path_of_a_file_that_a_c_library_reads_counts():
    member = checkpoint(lambda: pandas.read_parquet("table.parquet").x[0], "done")
    for value in (1, 2):
        pandas.DataFrame({"x": [value]}).to_parquet("table.parquet")
        assert member() == value


def test_an_open_archive_counts_by_its_file():
    member = checkpoint(lambda archive: archive["x"].item(), "done")
    for value in (1, 2):
        numpy.savez("arrays.npz", x=value)
        assert member(numpy.load("arrays.npz")) == value
