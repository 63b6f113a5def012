"""Results that the last release's `checkpoint` stored are kept, and taken over when asked."""

from pathlib import Path

from support import python

SCRIPT = """
    import numpy, mpicluster, tasks
    SCALE = {scale}
    @mpicluster.checkpoint(folder="done"{more})
    def member(number, field, years=3):
        tasks.note("calls", number)
        return SCALE * number * years + int(field.sum())
    print([member(number, numpy.ones(2)) for number in {numbers}])
"""


def run(scale, numbers, more=""):
    Path("calls").write_text("")
    done = python(SCRIPT.format(scale=scale, numbers=numbers, more=more))
    return done.stdout.strip(), Path("calls").read_text().split(), done.stderr


def test_they_are_counted_and_not_trusted_until_they_are_adopted(release, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(release))
        run(1, [1, 2, 3])
    results, calls, said = run(2, [1])
    assert (results, calls) == ("[8]", ["1"])
    assert "holds 3 results of member from mpicluster 0.1" in said and "adopt=True" in said

    results, calls, said = run(1, [2, 3], ", adopt=True")
    assert (results, calls) == ("[8, 11]", [])
    assert "2 results of member are adopted" in said
    assert run(1, [2, 3])[:2] == ("[8, 11]", [])
    assert run(2, [2], ", adopt=True")[:2] == ("[14]", ["2"])
