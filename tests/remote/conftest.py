import shlex
import sys

import pytest
import yaml
from support import fake_command

#: Stands in for the centre's mpicluster, of any version.
ECHO = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:]]))"


class Centre:
    """An `ssh` that runs the command here, in another home, as sshd would."""

    def __init__(self, folder, monkeypatch):
        self.home, self._config = folder / "centre", folder / "dask"
        self.copy = self.home / "from-laptop" / folder.relative_to("/")
        self.home.mkdir()
        self._config.mkdir()
        for name in (".bash_profile", ".bash_logout"):
            (self.home / name).write_text("printf 'noise {'\n")
        monkeypatch.setenv("DASK_CONFIG", str(self._config))
        ssh = f"""
            [ "$1" != -G ] || exit 0
            echo Welcome; cd {self.home}
            HOME=$PWD exec setsid -w env --default-signal sh -c "${{@: -1}}"
        """
        fake_command(monkeypatch, "ssh", ssh)
        self.echo = shlex.join([sys.executable, "-Sc", ECHO])
        self.configure(command=self.echo)

    def configure(self, **settings):
        config = {"mpicluster": {"ssh": {"hpc-1.example": settings}}}
        (self._config / "mpicluster.yaml").write_text(yaml.dump(config))

    def files(self):
        paths = [path for path in self.copy.rglob("[!.]*") if path.is_file()]
        return {str(path.relative_to(self.copy)) for path in paths}


@pytest.fixture
def centre(folder, monkeypatch):
    return Centre(folder, monkeypatch)
