from collections import Counter

from support import ROOT


def test_no_two_files_of_the_package_have_one_name():
    names = Counter(path.name for path in (ROOT / "mpicluster").rglob("*.py"))
    repeated = {name for name, number in names.items() if number > 1}
    assert repeated - {"__init__.py", "__main__.py"} == set()
