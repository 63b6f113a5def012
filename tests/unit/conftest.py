import dask.config
import pytest


@pytest.fixture(autouse=True)
def no_site(folder, monkeypatch):
    """The same results on a laptop and on a login host: no batch commands, and no defaults."""
    monkeypatch.setenv("PATH", str(folder / "no commands"))
    monkeypatch.setattr(dask.config, "paths", [str(folder / "dask")])
    with dask.config.set(mpicluster={}):
        yield
