"""A site's queues, parallel environments and resources, and how a job asks for them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

from ....base.units import MIB, count, mebibytes
from ....errors import SubmissionRefused
from ... import directives, runner
from ...job import Job
from ...limits import check_limits, check_name, longest
from .gridengine_replies import job_details, mark, qstat

#: What sites account memory in. Resident sizes first, since they are what `memory` means.
MEMORY = ("m_mem_free", "mem", "mem_free", "ram_free", "h_rss", "virtual_free", "h_data", "h_vmem")
#: What a job's processes map and never touch, which h_vmem counts: for a node, and for each CPU.
_UNUSED_PER_NODE, _UNUSED_PER_CPU = 1024 * MIB, 256 * MIB
GPUS = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")


def parse_size(text: str) -> int | None:
    """G is a power of 1024, and g a power of 1000."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?)([kmgt]?)", text, re.I | re.A)
    if not match:
        return None
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


class Resource(NamedTuple):
    """A row of `qconf -sc`."""

    name: str
    shortcut: str
    type: str
    relation: str
    requestable: str
    #: NO, YES (for each slot), JOB or HOST.
    consumable: str
    default: str


class Host(NamedTuple):
    """One queue on one host."""

    name: str
    slots: int
    #: Negative if it takes no jobs just now.
    free: int
    longest: int | None


class Offer(NamedTuple):
    """A parallel environment, and the hosts that have it in one queue."""

    name: str
    rule: str
    hosts: list[Host]


class Layout(NamedTuple):
    #: On each node.
    slots: int
    environment: str | None = None
    #: Named only if the environment would otherwise spread the slots over more hosts.
    hosts: tuple[str, ...] = ()


def choose_layout(offers: Sequence[Offer], nodes: int, cpus: int | None) -> Layout | None:
    """`nodes` hosts with `cpus` slots each, or with all that they have."""
    ranked = []
    for name, rule, hosts in offers:
        sizes = Counter(host.slots for host in hosts)
        usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
        slots = cpus or usual
        if rule.isdigit():
            if int(rule) < slots and not (cpus is None and sizes[int(rule)]):
                continue
            slots = int(rule)
        able = [host for host in hosts if host.slots == slots or (cpus and host.slots > slots)]
        if len(able) < nodes:
            continue
        emptiest = tuple(host.name for host in sorted(able, key=lambda h: -h.free)[:nodes])
        fills_hosts = all(host.slots == slots for host in able)
        if rule.isdigit():  # a larger rule is charged for slots that stay idle
            rank = 0 if cpus in (None, slots) else 3
        elif rule == "$pe_slots" and nodes == 1:
            rank = 0
        elif rule == "$round_robin" and slots == 1:
            rank = 1
        elif rule != "$pe_slots" and (nodes == 1 or fills_hosts):
            rank = 2
        elif rule == "$round_robin":  # even only while each of the hosts has room
            rank = 4
        else:
            continue
        named = emptiest if rank in (2, 4) else ()
        ranked.append(((rank, rank == 3 and slots, -len(able), name), Layout(slots, name, named)))
    return min(ranked)[1] if ranked else None


def _qconf(*options: str) -> str:
    reply = runner.run(["qconf", *options])
    return "" if re.match(r"no .* defined", reply.complaint) else reply.checked()


class Site:
    """The configuration, each part read at most once. Raises Unanswered."""

    def __init__(self) -> None:
        self.qconf = cache(_qconf)

    @cached_property
    def resources(self) -> dict[str, Resource]:
        rows = [line.split() for line in self.qconf("-sc").splitlines() if line[:1] != "#"]
        return {row[0]: Resource(*row[:7]) for row in rows if len(row) >= 7}

    def consumables(self, names: Sequence[str]) -> list[Resource]:
        known = [self.resources[name] for name in names if name in self.resources]
        return [item for item in known if "NO" not in (item.consumable, item.requestable)]

    def check_queue(self, queue: str) -> None:
        queues = self.qconf("-sql").split()
        for name in (item.partition("@")[0] for item in queue.split(",")):
            if re.fullmatch(r"[\w.+-]+", name):
                check_name("Grid Engine", name, queues)

    def queues(self, *filters: str) -> list[list[Host]]:
        found: dict[str, list[Host]] = {}
        listing = qstat(
            "-f", "-F", "h_rt", "-s", "r", "-u", runner.user(), "-U", runner.user(), *filters
        )
        for row in listing.iter("Queue-List"):
            queue, _, host = row.findtext("name", "").partition("@")
            slots, used = (int(row.findtext(key, "0")) for key in ("slots_total", "slots_used"))
            most = directives.seconds(row.findtext("resource[@name='h_rt']", ""))
            free = -1 if row.findtext("state") else slots - used
            if slots:
                found.setdefault(queue, []).append(Host(host, slots, free, most))
        return list(found.values())

    def offers(self, names: Sequence[str], nodes: int, filters: Sequence[str]) -> list[Offer]:
        offers = []
        for name in names:
            values = dict(re.findall(r"^(\w+) +(\S+)", self.qconf("-sp", name), re.M))
            if nodes == 1 or values.get("control_slaves") == "TRUE":  # else no rank can start
                queues = self.queues("-pe", name, *filters)
                offers += [Offer(name, values["allocation_rule"], hosts) for hosts in queues]
        return offers


class Fitting:
    """Finds the directives that give one job what it asks for on this site."""

    def __init__(self, site: Site, job: Job, given: dict[str, str], skipped: set[str]) -> None:
        self._site, self._job, self._given, self._skipped = site, job, given, skipped
        queue = given.get("-q") or job.queue
        self._filters = ["-q", queue] if queue else []
        if queue:
            site.check_queue(queue)

    def max_walltime(self) -> int | None:
        return longest([h.longest for hosts in self._site.queues(*self._filters) for h in hosts])

    def job(self) -> Job:
        job, site = self._job, self._site
        check_limits(job, None, walltime=self.max_walltime())
        self._check_parents()
        exclusive = [
            f"-l {item.name}=true"
            for item in site.resources.values()
            if item.relation == "EXCL" and item.requestable != "NO" and job.whole_nodes
        ][:1]
        takes_all = job.whole_nodes and not (exclusive and job.cpus)
        layout = self._layout(None if takes_all else job.cpus or 1)
        if job.cpus and job.cpus > layout.slots:
            raise SubmissionRefused(
                f"cpus_per_task={job.cpus} is more than the {count(layout.slots, 'slot')} that "
                "each node would have."
            )
        cpus = job.cpus or layout.slots
        memory, lines = self._memory(layout.slots, cpus)
        lines += exclusive + self._gpus(layout.slots)
        if layout.environment:
            lines.insert(0, f"-pe {layout.environment} {job.nodes * layout.slots}")
        if layout.hosts:
            lines.append(f"-l hostname={'|'.join(layout.hosts)}")
        if job.account:
            is_project = job.account in site.qconf("-sprjl").split()
            lines.append(f"{'-P' if is_project else '-A'} {job.account}")
        return job._replace(cpus=cpus, exclusive=job.whole_nodes, memory=memory, site=tuple(lines))

    def _check_parents(self) -> None:
        if self._job.after and "accounting=false" in self._site.qconf("-sconf").lower():
            for job_id, details in job_details(self._job.parents).items():
                if "mpicluster=" not in mark(details):
                    raise SubmissionRefused(
                        f"after: this Grid Engine keeps no accounting, so nothing could tell "
                        f"whether job {job_id} ends well. To wait for any end, use "
                        f'gridengine_extra="-hold_jid {job_id}".'
                    )

    def _layout(self, cpus: int | None) -> Layout:
        nodes, (name, _, total) = self._job.nodes, self._given.get("-pe", "").partition(" ")
        if total:
            least = total.replace(",", "-").partition("-")[0]  # of a range
            return Layout(max(1, int(least) // nodes) if least.isdecimal() else 1)
        if (nodes, cpus) == (1, 1) and not name:
            return Layout(1)
        names = self._site.qconf("-spl").split()
        if name:
            check_name("Grid Engine", name, names, "parallel environment")
        wanted = [f"{key}={value}" for key, value in self._given.items() if self._selects(key)]
        filters = [*self._filters, "-l", ",".join([f"h_rt={self._job.walltime}", *wanted])]
        offers = self._site.offers([name] if name else names, nodes, filters)
        if layout := choose_layout(offers, nodes, cpus):
            return layout
        shown = [
            f"{name} ({rule}) on {count(len(hosts), 'node')} of up to "
            f"{count(max(host.slots for host in hosts), 'slot')}"
            for name, rule, hosts in offers
        ]
        raise SubmissionRefused(
            f"No parallel environment gives {count(nodes, 'node')} with "
            f"{count(cpus, 'slot') if cpus else 'all slots'} each, so the job would never start. "
            f"There is: {'; '.join(shown) or 'none that can start its ranks'}. Ask for less, or "
            'set the slots yourself with gridengine_extra="-pe NAME SLOTS".'
        )

    def _selects(self, name: str) -> bool:
        """The user's request picks hosts by a value that does not change with their load."""
        resource = self._site.resources.get(name)
        return bool(resource and resource.relation == "==" and self._given[name])

    def _memory(self, slots: int, cpus: int) -> tuple[int | None, list[str]]:
        """What each node will have, and how to ask for it."""

        def multiplier(name: str) -> int:
            kind = self._site.resources[name].consumable
            return slots if kind == "YES" or (kind == "NO" and name.startswith("h_")) else 1

        def usable(name: str, text: str) -> int | None:
            size = (parse_size(text) or 0) * multiplier(name)
            return (max(size - unused, size // 2) if name == "h_vmem" else size) or None

        unused = _UNUSED_PER_NODE + cpus * _UNUSED_PER_CPU
        counted = self._site.consumables(MEMORY)
        # One with a default would bite if we left it out.
        names = [item.name for item in counted[:1]] + [
            item.name
            for item in counted[1:]
            if item.requestable == "FORCED" or parse_size(item.default)
        ] or ["mem_free"]
        given = [name for name in MEMORY if name in self._given.keys() & self._site.resources]
        memory = self._job.memory
        if given and (memory is None or names[0] in given):
            memory = usable(given[0], self._given[given[0]])
        elif memory is None or names[0] in self._skipped:
            defaults = (usable(item.name, item.default) for item in counted)
            return min(filter(None, defaults), default=memory), []
        if memory is None:
            return None, []
        sizes = {name: memory + (unused if name == "h_vmem" else 0) for name in names}
        lines = [f"-l {n}={mebibytes(-(-size // multiplier(n)))}M" for n, size in sizes.items()]
        return memory, lines

    def _gpus(self, slots: int) -> list[str]:
        job = self._job
        if not job.gpus or self._given.keys() & set(GPUS):
            return []
        for item in self._site.consumables(GPUS)[:1]:
            share = job.gpus / (slots if item.consumable == "YES" else 1)
            if item.consumable == "JOB" and job.nodes > 1:
                problem = f"{item.name} is counted on a job's first node only"
            elif share % 1 and item.type != "DOUBLE":
                problem = f"{item.name} is counted per slot, and a node has {slots} of those"
            else:
                return [f"-l {item.name}={share:g}"]
            break
        else:
            problem = f"it counts none of the resources {', '.join(GPUS)}"
        raise SubmissionRefused(
            f"gpus={job.gpus} cannot be asked of this Grid Engine: {problem}. Leave gpus out, "
            "and give the site's own request in gridengine_extra."
        )
