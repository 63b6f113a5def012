import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy
import pytest
import tasks
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from support import python

from mpicluster import InvalidRequest, checkpoint, checkpoints

SCRIPT = """
import dataclasses, enum, pathlib, numpy, mpicluster, tasks
{above}
@dataclasses.dataclass
class Setting:
    names: set
Kind = enum.Enum("Kind", "WET DRY")

@mpicluster.checkpoint(folder="stored")
def member(field, path, setting, kind, solver, years=3):
    tasks.note("calls")
    return solver(field.sum()) * years {body} if "a" in {{"a", "b", "c"}} else 0

field = numpy.arange(12.0).reshape(3, 4){layout}
print(member(field, pathlib.Path("in"), Setting({{"x", "y", "z"}}), Kind.WET, lambda x: x{call}))
"""


def calls():
    return len(Path("calls").read_text().split())


def test_a_later_process_finds_the_result_unless_the_body_has_changed():
    def run(**edits):
        parts = dict.fromkeys(["above", "body", "layout", "call"], "") | edits
        return float(python(SCRIPT.format(**parts)).stdout), calls()

    assert run() == (198, 1)
    assert run(above="\n\nOTHER = 1  # new", layout=".copy(order='F')", call=", years=3") == (
        198,
        1,
    )
    assert run(body="+ 1") == (199, 2)


def test_it_works_with_submit_map_and_delayed(local):
    def member(number, field):
        return tasks.note("calls") and number + field.sum()

    stored, field = checkpoint(member, "stored"), numpy.ones((4, 4))[:, ::2]
    client = Client(local.start())
    assert client.gather(client.map(stored, range(3), field=field, pure=False)) == [8, 9, 10]
    assert client.submit(stored, 1, field, pure=False).result() == 9
    assert dask.delayed(stored)(2, field).compute() == stored(2, field) == 10
    assert calls() == 3


def test_a_failure_is_not_stored_and_a_damaged_file_is_computed_again(caplog):
    stored = checkpoint(lambda: tasks.note("calls") and Path("input").read_text(), "stored")
    with pytest.raises(FileNotFoundError):
        stored()
    Path("input").write_text("text")
    assert stored() == "text"
    (path,) = Path("stored").glob("*/*")
    path.write_bytes(path.read_bytes()[:-3])
    assert (stored(), stored(), calls()) == ("text", "text", 3)
    assert "cannot be read" in caplog.text


def test_writers_at_once_leave_one_whole_file():
    stored = checkpoint(lambda: bytes(2**22), "stored")
    with ThreadPoolExecutor(8) as threads:
        assert {len(done) for done in threads.map(lambda _: stored(), range(8))} == {2**22}
    (path,) = Path("stored").glob("*/*")
    assert len(pickle.loads(path.read_bytes())) == 2**22


@pytest.mark.parametrize("value", [object(), threading.Lock(), [1, {"a": threading.Lock()}]])
def test_an_argument_with_no_stable_token_is_refused_by_name(value):
    with pytest.raises(InvalidRequest, match="the argument guard of"):
        checkpoint(lambda number, guard: number, "stored")(1, value)


def test_what_a_function_encloses_tells_it_from_its_siblings():
    def times(factor):
        return checkpoint(lambda number: factor * number, "stored")

    assert (times(2)(5), times(3)(5)) == (10, 15)


VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(["", "1", "set", "itself", b"1", 0.5]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("ab"), inner)
        | st.sets(st.sampled_from("ab"))
    ),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_arguments_share_a_token_only_if_they_are_equal(one, other):
    assert (checkpoints._token(one) == checkpoints._token(other)) == (one == other)
    assert checkpoints._token(pickle.loads(pickle.dumps(one))) == checkpoints._token(one)


def test_a_result_in_the_first_stored_form_is_found():
    path = Path("stored/sqrt-d0b11238961caef8/fdbd43cc93158dbf0002c8194eb5f17b.pickle")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\x80\x05K\x07.")
    assert checkpoint(math.sqrt, "stored")(2.25) == 7
