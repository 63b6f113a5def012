"""Two calls share a result only if no function could tell their arguments apart, and equal
arguments are found again."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import pathlib
import pickle
import types

import cloudpickle
import numpy
import pandas
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from hypothesis.extra import pandas as st_pandas

from mpicluster.checkpoints import identity


def key(value):
    return identity.of_call(lambda value: None, "f", [value], {}, "a version").key


class Quantity(numpy.ndarray):
    pass


def quantity(number, unit):
    array = numpy.array([number]).view(Quantity)
    array.unit = unit
    return array


@dataclasses.dataclass(frozen=True)
class Point:
    x: object


class Forgetful:
    def __init__(self, rate):
        self.rate = rate

    def __getstate__(self):
        return {}

    def __dask_tokenize__(self):
        return "always the same"


class Slotted:
    __slots__ = ("rate",)

    def __init__(self, rate):
        self.rate = rate


Kind = enum.Enum("Kind", "WET DRY")
SQUARE = xarray.DataArray(numpy.arange(4.0).reshape(2, 2), dims=["x", "y"])
ROW = [0]


def adding(step):
    return lambda number: number + step


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (SQUARE, xarray.DataArray(SQUARE.values.T, dims=["x", "y"])),
        (SQUARE, SQUARE.T),
        (SQUARE, SQUARE.assign_attrs(units="K")),
        (SQUARE.to_dataset(name="a"), SQUARE.to_dataset(name="a").set_coords("a")),
        (quantity(5, "m"), quantity(5, "km")),
        (numpy.array(["ssp5-85", "r1"], object), numpy.array(["ssp5", "85-r1"], object)),
        (numpy.ma.array([1, 2], mask=[0, 1]), numpy.ma.array([1, 2], mask=[1, 0])),
        (numpy.zeros(2, "M8[s]"), numpy.zeros(2, "M8[ms]")),
        (numpy.zeros(2, "i8"), numpy.zeros(2, "f8")),
        (numpy.ones((2, 2)), numpy.ones((2, 2), order="F")),
        (pandas.Series([1], name="a"), pandas.Series([1], name="b")),
        (pandas.Series(["a"], dtype="category"), pandas.Series(["a"])),
        (1, True),
        (1, 1.0),
        (0.0, -0.0),
        (1.0, numpy.float64(1)),
        ("a", pathlib.Path("a")),
        (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([ROW, ROW], [[0], [0]]),
        (list(range(20)), tuple(range(20))),
        (collections.defaultdict(list), collections.defaultdict(int)),
        (Forgetful(1), Forgetful(2)),
        (Slotted(1), Slotted(2)),
        (Kind.WET, Kind.DRY),
        (lambda x: x, lambda x: -x),
        (adding(1), adding(2)),
        (numpy.sin, numpy.cos),
        (numpy.sum, numpy.ma.sum),
        (numpy.random.default_rng(1), numpy.random.default_rng(2)),
    ],
)
def test_what_a_function_could_tell_apart_makes_two_calls(one, other):
    assert key(one) != key(other)


def circle():
    nodes = [types.SimpleNamespace(number=number) for number in range(3)]
    for node in nodes:
        node.others = [other for other in nodes if other is not node]
    return nodes


def looked_at(value):
    repr(value), value.attrs
    return value


def by_columns():
    frame = pandas.DataFrame({"a": [1.0, 2.0]})
    frame["b"] = [3.0, 4.0]
    return frame


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["ab", "ab"], ["ab", "".join("ab")]),
        (numpy.arange(8)[::2], numpy.array([0, 2, 4, 6])),
        (numpy.frombuffer(bytes(8)), numpy.zeros(1)),
        (SQUARE.copy(), looked_at(SQUARE.copy())),
        (by_columns(), pandas.DataFrame([[1.0, 3.0], [2.0, 4.0]], columns=["a", "b"])),
        (pandas.array(["a", None], "string[python]"), pandas.array(["a", None], "string[pyarrow]")),
        ({Point(0), Point(8), Point(16)}, {Point(16), Point(8), Point(0)}),
        (circle(), circle()),
        (adding(1), adding(1)),
    ],
)
def test_how_a_value_came_about_does_not_count(one, other):
    assert key(one) == key(other)


ATOMS = (
    st.none()
    | st.booleans()
    | st.integers(0, 2)
    | st.sampled_from(["", "1", "set", b"1", b"again", 0.5, 1.0, Kind.WET, pathlib.Path("1")])
    | st.just(datetime.date(2000, 1, 1))
)
OBJECTS = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.lists(ATOMS, min_size=16, max_size=17)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("ab"), inner)
        | st.frozensets(st.sampled_from("ab") | st.builds(Point, st.sampled_from("ab")))
        | st.builds(Point, inner)
        | st.builds(types.SimpleNamespace, a=inner)
    ),
    max_leaves=4,
)
ARRAYS = st_numpy.arrays(
    st_numpy.scalar_dtypes() | st_numpy.unicode_string_dtypes() | st_numpy.array_dtypes(max_size=2),
    st_numpy.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
FRAMES = st_pandas.data_frames(
    [
        st_pandas.column("number", dtype=float),
        st_pandas.column("name", elements=st.sampled_from(["a", "b-", "-c", None])),
        st_pandas.column("day", dtype="datetime64[ns]"),
    ],
    index=st_pandas.indexes(dtype=int, max_size=3) | st_pandas.range_indexes(max_size=3),
)
LABELLED = st_numpy.arrays(float, (2, 2)).map(
    lambda values: xarray.DataArray(values, {"x": [1, 2], "y": ["a", "b"]}, name="field")
)


def seen(value):
    """All that a function could tell of it."""
    if isinstance(value, pandas.DataFrame):
        return type(value.index), repr(value.dtypes), repr(value.to_dict("split"))
    if isinstance(value, xarray.DataArray):
        return value.values.tobytes()
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, repr(value.tolist())
    return repr(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)


@pytest.mark.parametrize("values", [OBJECTS, ARRAYS, FRAMES, LABELLED])
@given(data=st.data())
def test_values_that_share_a_key_look_the_same(values, data):
    by_key = {}
    for value in data.draw(st.lists(values, min_size=2, max_size=3)):
        first = by_key.setdefault(key(value), value)
        assert seen(first) == seen(value) or (values is OBJECTS and first == value)


@given(ARRAYS.filter(lambda array: array.size and array.dtype.kind in "iu"), st.integers(0, 99))
def test_one_changed_element_changes_the_key(array, place):
    changed = array.copy()
    changed.flat[place % array.size] ^= 1
    assert key(changed) != key(array)


@pytest.mark.parametrize(
    "values", [OBJECTS, FRAMES, LABELLED, ARRAYS.filter(lambda a: a.dtype.isnative)]
)
@given(data=st.data())
def test_a_copy_has_the_same_key(values, data):
    value = data.draw(values)
    assert key(pickle.loads(cloudpickle.dumps(value))) == key(copy.deepcopy(value)) == key(value)


def test_a_later_process_finds_them_whatever_its_seed_or_other_packages(project):
    project.write(
        "script.py",
        """
        import sys, numpy, pandas, xarray, mpicluster, tasks
        member = mpicluster.checkpoint(lambda *values: tasks.note("calls"), "done")
        frame = pandas.DataFrame({"name": ["a", "b"], "number": [1.5, 2]})
        masked = numpy.ma.array([1, 2], mask=[0, 1])
        member(numpy.int64(3), masked, frame, frame.to_xarray(), {"a", "b"})
        """,
    )
    assert project.run()[1] == ["ran"]
    project.write("xxhash.py", "def xxh64(data): raise AssertionError")
    project.edit("script.py", "import sys, ", "import sys; sys.modules['pyarrow'] = None\nimport ")
    assert project.run()[1] == []
