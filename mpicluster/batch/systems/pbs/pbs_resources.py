"""The queues and nodes of a PBS site, and what they allow a job."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from ....base.units import MIB
from ....errors import RefusedOption, Unanswered
from ... import directives, runner
from ...directives import integer
from ...job import Job
from ...limits import check_limits, check_name
from .pbs_replies import Attributes, parse_records, parse_size
from .pbs_requests import as_overridden


def _serving(vnodes: Mapping[str, Attributes], name: str, queue: Attributes) -> list[Attributes]:
    # A site ties nodes to queues by name, or by a label that the queue gives to each chunk.
    labels = {
        key.replace("default_chunk.", "resources_available."): value
        for key, value in queue.items()
        if key.startswith("default_chunk.") and parse_size(value) is None
    }
    own = [vnode for vnode in vnodes.values() if vnode.get("queue") == name]
    if not own:
        own = [vnode for vnode in vnodes.values() if "queue" not in vnode]
    return [
        vnode
        for vnode in own
        if all(value in vnode.get(key, "").split(",") for key, value in labels.items())
    ]


def usual_node(
    vnodes: Mapping[str, Attributes], name: str, queue: Attributes, gpus: int | None = None
) -> tuple[int, int]:
    """Return the CPUs and memory of the commonest kind of host that serves a queue.

    Only hosts with so many GPUs count. Both are zero if there is none.
    """
    cpus: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    devices: Counter[str] = Counter()
    for vnode in _serving(vnodes, name, queue):
        host = vnode.get("resources_available.host", "")
        cpus[host] += integer(vnode.get("resources_available.ncpus", "")) or 0
        memory[host] += parse_size(vnode.get("resources_available.mem", "")) or 0
        devices[host] += integer(vnode.get("resources_available.ngpus", "")) or 0
    # Nodes of one kind differ by a few megabytes.
    kinds: dict[tuple[int, int], list[int]] = {}
    for host in cpus:
        if cpus[host] > 0 and devices[host] >= (gpus or 0):
            kinds.setdefault((cpus[host], memory[host].bit_length()), []).append(memory[host])
    if not kinds:
        return 0, 0
    commonest = max(sorted(kinds), key=lambda kind: len(kinds[kind]))
    return commonest[0], min(kinds[commonest])


def _describe(*command: str) -> dict[str, dict[str, str]]:
    """Return the command's records, or none if PBS does not answer: then qsub has the last word."""
    with suppress(Unanswered):
        return parse_records(runner.run(command).checked())
    return {}


class Site:
    def __init__(self) -> None:
        self._queues = _describe("qstat", "-Q", "-f", "-w")
        servers = _describe("qstat", "-B", "-f", "-w") if self._queues else {}
        self._server = next(iter(servers.values()), {})
        self._vnodes = cache(lambda: _describe("pbsnodes", "-a", "-v"))

    def queue(self, job: Job, given: Mapping[str, str]) -> tuple[str, Attributes]:
        """Return its name, and its attributes over the server's. Another server's has none."""
        name = given.get("-q") or job.queue or self._server.get("default_queue", "")
        if not name or "@" in name or not self._queues:
            return name, {}
        check_name("PBS", name, self._queues)
        # The server's limits hold only where the queue in which the job ends up has none.
        is_routed = self._queues[name].get("queue_type", "").lower().startswith("r")
        if is_routed:
            return name, self._queues[name]
        return name, self._server | self._queues[name]

    def _gpu_label(self, wanted: str) -> tuple[str, str]:
        """Return the resource in which the site has put this type of GPU. PBS has none for it."""
        for vnode in self._vnodes().values():
            if not integer(vnode.get("resources_available.ngpus")):
                continue
            for key, text in vnode.items():
                if not key.startswith("resources_available."):
                    continue
                for value in text.split(","):
                    if value.lower() == wanted.lower():
                        return key.partition(".")[2], value
        raise RefusedOption.of(
            "gpus",
            f"no node with GPUs has a resource whose value is {wanted!r}. Give just their "
            "number, and the site's own request in pbs_extra.",
        )

    def gives_whole_nodes(self, job: Job, given: Mapping[str, str]) -> bool:
        name, queue = self.queue(job, given)
        sharing = [vnode.get("sharing", "") for vnode in _serving(self._vnodes(), name, queue)]
        return bool(sharing) and all(re.match("(force|default)_excl", kind) for kind in sharing)

    def one_job_rules(self, job: Job, given: Mapping[str, str]) -> set[str]:
        """Return which of the server and the job's queue allow the user just one job."""
        name = self.queue(job, given)[0]
        destination = self._queues.get(name, {}).get("route_destinations", "")
        if destination in self._queues:
            name = destination

        def allows_one(limits: Attributes) -> bool:
            for key in ("max_run", "max_queued"):
                most = dict(re.findall(r"\[(\w:[^=]+)=([0-9]+)\]", limits.get(key, "")))
                own = most.get(f"u:{runner.user()}", most.get("u:PBS_GENERIC"))
                if "1" in (own, most.get("p:PBS_GENERIC")):
                    return True
            return limits.get("max_user_run") == "1"

        owners = {"the server": self._server, f"queue {name}": self._queues.get(name, {})}
        return {owner for owner, limits in owners.items() if allows_one(limits)}

    def fit(self, job: Job, given: Mapping[str, str]) -> Job:
        job = as_overridden(job, given)
        name, queue = self.queue(job, given)
        if queue and job.gpu_type and "select" not in given:
            label = self._gpu_label(job.gpu_type)
            job = job._replace(site=("=".join(label),))
            queue = {**queue, f"default_chunk.{label[0]}": label[1]}
        most = {key.removeprefix("resources_max."): value for key, value in queue.items()}
        most_cpus = integer(most.get("ncpus"))
        most_memory = parse_size(most.get("mem", ""))
        has_size = "select" in given or (job.cpus and job.memory)
        if queue and job.whole_nodes and not has_size:
            # PBS has no word for all of a node, and may confine even an exclusive job to its chunk.
            cpus, memory = usual_node(self._vnodes(), name, queue, gpus=job.gpus)
            if most_cpus:
                cpus = min(cpus, most_cpus // job.nodes)
            if most_memory:
                memory = min(memory, most_memory // job.nodes)
            memory -= memory % MIB
            job = job._replace(
                cpus=job.cpus or cpus or None, memory=job.memory or memory or None, exclusive=True
            )
        elif job.memory is None:
            job = job._replace(memory=parse_size(queue.get("default_chunk.mem", "")))
        # qsub would refuse these too, but a ladder's later rungs only when they are needed.
        check_limits(job, name, walltime=directives.seconds(most.get("walltime", "")))
        check_limits(job, name, nodes=integer(most.get("nodect")), total_cpus=most_cpus)
        check_limits(job, name, total_gpus=integer(most.get("ngpus")), total_memory=most_memory)
        return job
