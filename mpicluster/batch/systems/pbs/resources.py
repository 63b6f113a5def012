"""The queues and nodes of a PBS site, and what they allow a job."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from ....base.errors import Unanswered
from ....base.units import MIB
from ... import directives, runner
from ...directives import integer
from ...job import Job
from ...limits import check_limits, check_name
from .replies import Attributes, parse_records, parse_size
from .requests import as_overridden


def usual_node(vnodes: Mapping[str, Attributes], name: str, queue: Attributes) -> tuple[int, int]:
    """The CPUs and memory of the commonest kind of host that serves a queue; zeros if none does."""
    # A site ties nodes to queues by name, or by a label that the queue gives to each chunk.
    labels = {
        key.replace("default_chunk.", "resources_available."): value
        for key, value in queue.items()
        if key.startswith("default_chunk.") and parse_size(value) is None
    }
    own = [vnode for vnode in vnodes.values() if vnode.get("queue") == name]
    cpus: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    for vnode in own or [vnode for vnode in vnodes.values() if "queue" not in vnode]:
        if all(value in vnode.get(key, "").split(",") for key, value in labels.items()):
            host = vnode.get("resources_available.host", "")
            cpus[host] += integer(vnode.get("resources_available.ncpus", "")) or 0
            memory[host] += parse_size(vnode.get("resources_available.mem", "")) or 0
    # Nodes of one kind differ by a few megabytes.
    kinds: dict[tuple[int, int], list[int]] = {}
    for host in +cpus:
        kinds.setdefault((cpus[host], memory[host].bit_length()), []).append(memory[host])
    if not kinds:
        return 0, 0
    commonest = max(sorted(kinds), key=lambda kind: len(kinds[kind]))
    return commonest[0], min(kinds[commonest])


def _describe(*command: str) -> dict[str, dict[str, str]]:
    """Empty if PBS does not answer: then qsub and the job's comment have the last word."""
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
        """Its name, and its attributes over the server's. None for a queue of another server."""
        name = given.get("-q") or job.queue or self._server.get("default_queue", "")
        if not name or "@" in name or not self._queues:
            return name, {}
        check_name("PBS", name, self._queues)
        # The server's limits hold only where the queue in which the job ends up has none.
        is_routed = self._queues[name].get("queue_type", "").lower().startswith("r")
        return name, {**({} if is_routed else self._server), **self._queues[name]}

    def fit(self, job: Job, given: Mapping[str, str]) -> Job:
        job = as_overridden(job, given)
        name, queue = self.queue(job, given)
        most = {key.removeprefix("resources_max."): value for key, value in queue.items()}
        most_cpus, most_memory = integer(most.get("ncpus")), parse_size(most.get("mem", ""))
        if queue and job.whole_nodes and not ("select" in given or (job.cpus and job.memory)):
            # PBS has no word for all of a node, and may confine even an exclusive job to its chunk.
            cpus, memory = usual_node(self._vnodes(), name, queue)
            cpus = min(cpus, most_cpus // job.nodes) if most_cpus else cpus
            memory = (min(memory, most_memory // job.nodes) if most_memory else memory) // MIB * MIB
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
