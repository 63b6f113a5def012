"""What one job asks of a batch system."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

#: Starts an entry of `after` that is a job of a campaign. It may end in any way, and the dependent
#: sees for itself whether the campaign has succeeded.
ANY_END = "ended:"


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
    def parents(self) -> dict[str, str]:
        """The id of each job that it waits for, with "afterok" or "afterany"."""
        kinds = {}
        for entry in self.after:
            is_any = self.after_any or entry.startswith(ANY_END)
            kinds[entry.removeprefix(ANY_END)] = "afterany" if is_any else "afterok"
        return kinds

    @property
    def campaigns_jobs(self) -> list[str]:
        return [entry.removeprefix(ANY_END) for entry in self.after if entry.startswith(ANY_END)]

    def dependency_list(self, checked: Callable[[str], str]) -> str:
        """Return its parents as Slurm and PBS take them."""
        ids: dict[str, list[str]] = {}
        for job_id, kind in self.parents.items():
            ids.setdefault(kind, []).append(checked(job_id))
        return ",".join(":".join([kind, *own]) for kind, own in ids.items())

    @property
    def log(self) -> Path | None:
        return self.folder / "log" if self.folder else None
