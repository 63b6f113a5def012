"""How results are stored, and what happens when they cannot be."""

import json
import os
import pickle
import stat
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import tasks
from support import python

from mpicluster import checkpoint


def stored_files():
    return sorted(path for path in Path("done").rglob("*") if path.is_file())


def member(number, case="wet"):
    return tasks.note("calls", number)


def test_a_person_can_tell_which_call_a_file_is_of_and_load_it():
    checkpoint(member, "done")(7, case="ssp5/8.5")
    (path,) = stored_files()
    assert path.name.startswith("number=7,case=ssp5_8.5-")
    assert json.loads(path.read_bytes().splitlines()[0][1:])["call"] == "member(7, case='ssp5/8.5')"
    assert pickle.loads(path.read_bytes()) == 7


def test_results_are_spread_over_folders():
    stored = checkpoint(abs, "done")
    for number in range(100):
        stored(number)
    assert len({path.parent for path in stored_files()}) > 50


def test_is_stored_and_forget_work_on_one_call():
    stored = checkpoint(member, "done")
    assert not stored.is_stored(1) and not Path("done").exists()
    stored(1), stored(2)
    stored.forget(number=1)
    stored.forget(3)
    assert (stored.is_stored(1), stored.is_stored(2)) == (False, True)


def test_reuse_and_each_reason_are_told_once_with_their_counts(said):
    scale = 1
    stored = checkpoint(lambda number: scale * number, "done")
    for scale, numbers in [(1, range(5)), (2, range(3)), (1, range(2))]:  # noqa: B007
        list(map(stored, numbers))
    again, reused = said()
    assert again.startswith("3 results of lambda are computed again: scale changed. If that is")
    assert reused == "2 results of lambda are reused"
    assert len(stored_files()) == 8


def test_many_reasons_are_counted_together(said):
    stored = checkpoint(os.path.getsize, "done")
    for text in ("a", "ab"):
        for name in map(str, range(20)):
            Path(name).write_text(text)
            stored(name)
    *named, rest = said()
    assert (len(named), rest) == (
        5,
        "15 results of getsize are computed again: other files changed",
    )


def test_a_failure_is_not_stored():
    with pytest.raises(FileNotFoundError):
        checkpoint(os.path.getsize, "done")("input")
    assert stored_files() == []


def test_a_damaged_file_is_computed_again(said):
    stored = checkpoint(member, "done")
    stored(1)
    (path,) = stored_files()
    path.write_bytes(path.read_bytes()[:-3])
    assert (stored(1), stored(1), Path("calls").read_text()) == (1, 1, "1\n1\n")
    assert "the stored file cannot be read" in said()[0]


def test_writers_at_once_leave_one_whole_file():
    stored = checkpoint(bytes, "done")
    with ThreadPoolExecutor(8) as threads:
        assert {len(done) for done in threads.map(stored, [2**22] * 8)} == {2**22}
    (path,) = stored_files()
    assert len(pickle.loads(path.read_bytes())) == 2**22


def test_parts_of_killed_writers_do_not_pile_up():
    killed = """
        import os, mpicluster
        class Fatal:
            def __reduce__(self): os._exit(9)
        mpicluster.checkpoint(lambda: Fatal(), "done")()
    """
    for _ in range(2):
        python(killed, status=9)
    (part,) = stored_files()
    os.utime(part, (0, 0))
    checkpoint(lambda: 1, "done")()
    assert not part.exists()


def test_a_large_result_is_stored_with_no_second_copy():
    tracemalloc.start()
    try:
        checkpoint(numpy.ones, "done")(2**23)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * 2**26
    finally:
        tracemalloc.stop()


class Quantity(numpy.ndarray):
    pass


def test_an_array_that_carries_a_unit_comes_back_with_it():
    def measure():
        length = numpy.array([5]).view(Quantity)
        length.unit = "km"
        return length

    stored = checkpoint(measure, "done")
    assert [(type(length), length.unit) for length in (stored(), stored())] == [
        (Quantity, "km")
    ] * 2


def test_a_result_that_cannot_be_stored_is_returned_and_told_of(said):
    assert list(checkpoint(lambda: (n for n in [1]), "done")()) == [1]
    assert "1 result of lambda is not stored: it cannot be pickled" in said()[0]
    assert stored_files() == []
    Path("file").touch()
    assert checkpoint(abs, "file/done")(-1) == 1
    assert f"1 result of abs is not stored: {os.path.abspath('file/done')}: " in said()[0]


def test_others_can_read_but_never_write_whatever_the_umask():
    before = os.umask(0)
    try:
        checkpoint(abs, "done/deeper")(1)
    finally:
        os.umask(before)
    paths = [Path("done"), *Path("done").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o755, 0o644}
