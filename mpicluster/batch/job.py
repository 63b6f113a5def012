"""What one job asks of a batch system."""

from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    """One job to ask for. CPUs, memory (bytes) and GPUs are per node; walltime is seconds."""

    #: Unique, and of letters, digits and "-". The job must carry it, so that `poll` can show it.
    token: str
    #: The job's own folder, named as the token. None if it does not exist at submission.
    folder: Path | None
    name: str
    account: str | None = None
    queue: str | None = None
    nodes: int = 1
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    walltime: int = 3600
    #: Without `cpus` a job takes whole nodes; this is the user's override.
    exclusive: bool | None = None
    after: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    #: Directives that `fit` chose from the site's configuration. None if it has not been asked.
    site: tuple[str, ...] | None = None
    gpu_type: str | None = None
    #: It starts however the jobs of `after` end.
    after_any: bool = False

    @property
    def whole_nodes(self) -> bool:
        return self.cpus is None if self.exclusive is None else self.exclusive

    @property
    def dependency_type(self) -> str:
        return "afterany" if self.after_any else "afterok"

    @property
    def log(self) -> Path | None:
        return self.folder and self.folder / "log"
