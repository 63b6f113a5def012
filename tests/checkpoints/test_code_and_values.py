"""A result is reused only while the code and the values that it came from are unchanged."""

import functools
import logging
import sqlite3
import threading
from pathlib import Path

import pytest

from mpicluster import InvalidRequest, checkpoint

SCRIPT = """
    import dataclasses, enum, functools
    from random import Random, seed, random
    import mpicluster, tasks, tools, package.inner
    from tools import cached

    SCALE = 2
    UNUSED = 1

    class State(enum.Enum):
        GOOD = 1
        def sign(self): return +1

    @dataclasses.dataclass
    class Grid:
        cells: int = 4
        @property
        def area(self):
            return self.cells * 10
        @staticmethod
        def halo(): return 11

    def doubled(f):
        @functools.wraps(f)
        def wrapper(*args): return 2 * f(*args)
        return wrapper

    @doubled
    def helper(x):
        return x + 12

    @mpicluster.checkpoint(folder="done")
    def member(n):
        tasks.note("calls", n)
        import late
        from later import term
        seed(n)
        try:
            total = helper(n) * SCALE + Grid().area + Grid.halo() + State.GOOD.sign()
        except KeyError:
            return None
        total += sum(tools.weight(k) for k in {"a", "b", "c"}) + cached() + package.inner.OFFSET
        return total + late.term() + term() + int(random()), State.GOOD

    total, state = member(1)
    print(total, state == State.GOOD)
"""
TOOLS = """
    import functools
    WEIGHT = 3
    def weight(key): return WEIGHT
    @functools.lru_cache
    def cached(): return 5
    def unused(): return 6
"""


@pytest.fixture
def campaign(project):
    project.write("script.py", SCRIPT)
    project.write("tools.py", TOOLS)
    project.write("package/inner.py", "OFFSET = 7")
    for name in ("late.py", "later.py"):
        project.write(name, "def term(): return 8\ndef unused(): return 9")
    assert project.run() == ("141 True", ["1"])
    return project


@pytest.mark.parametrize(
    ("file", "old", "new", "total", "name"),
    [
        ("script.py", "SCALE = 2", "SCALE = 3", 167, "SCALE"),
        ("script.py", "x + 12", "x + 13", 145, "helper"),
        ("script.py", "2 * f(", "3 * f(", 167, "helper"),
        ("script.py", "cells * 10", "cells * 20", 181, "Grid.area"),
        ("script.py", "cells: int = 4", "cells: int = 5", 151, "Grid"),
        ("script.py", "return 11", "return 12", 142, "Grid.halo"),
        ("script.py", "return +1", "return -1", 139, "State.sign"),
        ("tools.py", "WEIGHT = 3", "WEIGHT = 4", 144, "WEIGHT"),
        ("tools.py", "return 5", "return 6", 142, "cached"),
        ("package/inner.py", "7", "8", 142, "OFFSET"),
        ("late.py", "8", "9", 142, "term"),
        ("later.py", "8", "9", 142, "term"),
    ],
)
def test_an_edit_of_what_it_reaches_is_computed_again_and_named(
    campaign, file, old, new, total, name
):
    campaign.edit(file, old, new)
    assert campaign.run() == (f"{total} True", ["1"])
    assert f"1 result of member is computed again: {name}" in campaign.said


def test_docstrings_comments_lines_and_unused_code_do_not_count(campaign):
    campaign.edit("script.py", "def member(n):", '\n\ndef member(n):\n    """New."""\n\n    # Too.')
    campaign.edit("script.py", "def area(self):", 'def area(self):\n        """New."""')
    campaign.edit("script.py", "class Grid:", 'class Grid:\n    """New."""')
    campaign.edit("script.py", "def helper(x):", 'def helper(x):\n    """New."""')
    campaign.edit("script.py", "UNUSED = 1", "UNUSED = 2")
    campaign.edit("tools.py", "def cached():", 'def cached(): "New.";')
    for name in ("tools.py", "late.py", "later.py"):
        campaign.edit(name, "def unused(): return", "def unused(): return 1 +")
    assert campaign.run() == ("141 True", [])
    assert campaign.said == "mpicluster: 1 result of member is reused\n"


def test_the_notice_gives_the_version_that_keeps_the_results(campaign):
    campaign.edit("script.py", "SCALE = 2", "SCALE = 3")
    campaign.run()
    version = campaign.said.split("harmless, ")[1].split()[0]
    campaign.edit("script.py", 'folder="done"', f'folder="done", {version}')
    assert campaign.run() == ("141 True", [])


def test_a_module_that_is_found_only_as_it_runs_counts_by_its_file(project):
    project.write("plugins/a.py", "VALUE = 1")
    project.write(
        "script.py",
        """
        import importlib, mpicluster
        @mpicluster.checkpoint(folder="done")
        def member(name): return importlib.import_module(f"plugins.{name}").VALUE
        print(member("a"))
        """,
    )
    assert project.run()[0] == "1"
    project.edit("plugins/a.py", "1", "2")
    assert project.run()[0] == "2"


def test_a_callable_object_and_a_namespace_with_a_set_are_found_under_another_seed(project):
    project.write(
        "script.py",
        """
        import types, pathlib, mpicluster, tasks
        HERE = pathlib.Path(__file__).parent
        class Model:
            def __init__(self): self.names = {"x", "y", "z", ("a", frozenset("bcd"))}
            def __call__(self, options):
                return tasks.note(HERE / "calls", len(self.names | options.names)), __file__
        print(mpicluster.checkpoint(Model(), "done")(types.SimpleNamespace(names={"p", "q"}))[0])
        """,
    )
    assert project.run() == ("6", ["6"])
    project.edit("script.py", "class Model", "# A comment.\nclass Model")
    assert project.run() == project.run() == ("6", [])


def test_each_call_sees_the_values_of_that_moment():
    member = checkpoint(lambda number: scale * number, "done")
    results = []
    for scale in (2, 3, 2):  # noqa: B007
        results.append(member(5))
    assert results == [10, 15, 10]


def test_the_object_of_a_bound_method_counts_at_each_call_and_under_a_version():
    class Model:
        def run(self):
            return self.rate

    model = Model()
    run = checkpoint(model.run, "done", version=1)
    for model.rate in (1, 2):
        assert run() == model.rate


def test_the_arguments_of_a_partial_count_under_a_version():
    powers = [checkpoint(functools.partial(pow, base), "done", version=1) for base in (2, 3)]
    assert [power(2) for power in powers] == [4, 9]


def test_siblings_do_not_replace_each_others_results():
    def times(factor):
        return checkpoint(lambda number: factor * number, "done")

    assert (times(2)(5), times(3)(5)) == (10, 15)
    assert times(2).is_stored(5) and times(3).is_stored(5)


def test_version_stands_in_for_code_and_values_but_not_for_arguments_or_files():
    def stored(factor, version):
        def member(number):
            return factor * number * int(Path("input").read_text())

        return checkpoint(member, "done", version=version)

    Path("input").write_text("1")
    assert (stored(2, "a")(5), stored(3, "a")(5), stored(3, "a")(6)) == (10, 10, 18)
    assert stored(3, "b")(5) == 15
    Path("input").write_text("2")
    assert stored(3, "a")(5) == 30


def test_markers_with_no_state_are_told_apart():
    fast, slow = object(), object()
    member = checkpoint(lambda mode=fast: "slow" if mode is slow else "fast", "done")
    assert (member(), member(slow), member(fast)) == ("fast", "slow", "fast")
    by_value = checkpoint(lambda: chosen is fast, "done")
    for chosen in (fast, slow):
        assert by_value() is (chosen is fast)


def test_a_logger_or_a_lock_is_no_input(said):
    def stored(name):
        log, lock = logging.getLogger(name), threading.Lock()
        return checkpoint(lambda guard: log.debug(f"{lock} {guard}"), "done")

    stored("one")(threading.RLock())
    assert stored("other").is_stored(threading.RLock())
    assert said() == []


def test_a_value_that_cannot_be_identified_is_named_once_and_what_is_beside_it_counts(said):
    tools = {"database": sqlite3.connect(":memory:"), "factor": 2}
    member = checkpoint(lambda number: tools["factor"] * number, "done")
    assert (member(1), member(2)) == (2, 4)
    (notice,) = said()
    assert "cannot identify tools" in notice and "Connection" in notice
    tools["factor"] = 3
    assert member(1) == 3


@pytest.mark.parametrize("value", [object(), (n for n in [1]), [1, {"a": sqlite3.connect("")}]])
def test_an_argument_that_cannot_be_identified_is_refused_by_name(value):
    with pytest.raises(InvalidRequest, match="the argument source of"):
        checkpoint(lambda number, source: number, "done")(1, value)


def test_a_decorators_own_defaults_decide():
    def plain(number, factor=1):
        return number * factor

    @functools.wraps(plain)
    def doubling(number, factor=2):
        return plain(number, factor)

    member = checkpoint(doubling, "done")
    assert (member(5), member(5, factor=1)) == (10, 5)
    assert member.is_stored(number=5, factor=2)


@pytest.mark.parametrize(
    "keywords", [{"inputs": 3}, {"inputs": [None]}, {"version": [1]}, {"adopt": "yes"}]
)
def test_a_wrong_keyword_is_refused_at_once(keywords):
    with pytest.raises(InvalidRequest, match=next(iter(keywords))):
        checkpoint(folder="done", **keywords)


def test_namesakes_that_swap_places_are_a_change():
    one, other = (lambda: 1), (lambda: 2)
    member = checkpoint(lambda: (first(), second()), "done")
    for first, second in [(one, other), (other, one), (one, one)]:
        assert member() == (first(), second())


def test_a_distribution_counts_without_its_generator_unless_it_is_drawn_from(project):
    project.write(
        "script.py",
        """
        import sys, numpy, mpicluster, tasks
        from scipy.stats import norm
        @mpicluster.checkpoint(folder="done")
        def share(wide): return tasks.note("calls") and wide.cdf(0) + norm.cdf(0)
        draw = mpicluster.checkpoint(lambda: norm.rvs(), "done")
        print(share(norm(0, 2)), draw())
        """,
    )
    first, _ = project.run()
    again, calls = project.run()
    assert calls == [] and again != first


def test_a_method_must_be_asked_with_its_object():
    class Model:
        @checkpoint(folder="done")
        def run(self, number):
            return number

    with pytest.raises(TypeError, match="pass its object first"):
        Model().run.forget(1)
