"""A site's queues, parallel environments and resources, and how a job asks for them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

from ....base.units import MIB, count, mebibytes
from ....errors import RefusedOption, SubmissionRefused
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
    """Return bytes. G is a power of 1024, and g a power of 1000."""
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


class _Match(IntEnum):
    """How well an environment's allocation rule gives a job its nodes, the best first."""

    EXACT = 0
    ONE_SLOT_EACH = 1
    ON_NAMED_HOSTS = 2
    #: A larger fixed rule is charged for slots that stay idle.
    IDLE_SLOTS = 3
    #: Round robin over named hosts is even only while each of them has room.
    WHILE_HOSTS_HAVE_ROOM = 4


def _slots_per_node(offer: Offer, cpus: int | None) -> int | None:
    """Return what each node would get, or None if the offer's fixed rule gives too few."""
    sizes = Counter(host.slots for host in offer.hosts)
    usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
    wanted = cpus or usual
    if not offer.rule.isdigit():
        return wanted
    fixed = int(offer.rule)
    fills_a_host = cpus is None and fixed in sizes
    return fixed if fixed >= wanted or fills_a_host else None


def _match(
    rule: str, *, nodes: int, cpus: int | None, slots: int, fills_hosts: bool
) -> _Match | None:
    if rule.isdigit():
        return _Match.EXACT if cpus in (None, slots) else _Match.IDLE_SLOTS
    if rule == "$pe_slots":
        return _Match.EXACT if nodes == 1 else None
    if rule == "$round_robin" and slots == 1:
        return _Match.ONE_SLOT_EACH
    if nodes == 1 or fills_hosts:
        return _Match.ON_NAMED_HOSTS
    return _Match.WHILE_HOSTS_HAVE_ROOM if rule == "$round_robin" else None


def choose_layout(offers: Sequence[Offer], nodes: int, cpus: int | None) -> Layout | None:
    """Return the best way to get `nodes` hosts with `cpus` slots each, or with all their slots."""
    ranked = []
    for offer in offers:
        slots = _slots_per_node(offer, cpus)
        if slots is None:
            continue
        if cpus:
            able = [host for host in offer.hosts if host.slots >= slots]
        else:
            able = [host for host in offer.hosts if host.slots == slots]
        fills_hosts = all(host.slots == slots for host in able)
        match = _match(offer.rule, nodes=nodes, cpus=cpus, slots=slots, fills_hosts=fills_hosts)
        if match is None or len(able) < nodes:
            continue
        layout = Layout(slots, offer.name)
        if match in (_Match.ON_NAMED_HOSTS, _Match.WHILE_HOSTS_HAVE_ROOM):
            emptiest = sorted(able, key=lambda host: -host.free)[:nodes]
            layout = layout._replace(hosts=tuple(host.name for host in emptiest))
        charged = slots if match is _Match.IDLE_SLOTS else 0
        ranked.append(((match, charged, -len(able), offer.name), layout))
    if not ranked:
        return None
    _, best = min(ranked)
    return best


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
                found.setdefault(queue, []).append(Host(host, slots=slots, free=free, longest=most))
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

    def __init__(self, site: Site, job: Job, *, given: dict[str, str], skipped: set[str]) -> None:
        self._site = site
        self._job = job
        self._given = given
        self._skipped = skipped
        queue = given.get("-q") or job.queue
        self._filters = ["-q", queue] if queue else []
        if queue:
            site.check_queue(queue)

    def max_walltime(self) -> int | None:
        return longest([h.longest for hosts in self._site.queues(*self._filters) for h in hosts])

    def job(self) -> Job:
        job = self._job
        site = self._site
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
                    raise RefusedOption.of(
                        "after",
                        f"this Grid Engine keeps no accounting, so nothing could tell "
                        f"whether job {job_id} ends well. To wait for any end, use "
                        f'gridengine_extra="-hold_jid {job_id}".',
                    )

    def _layout(self, cpus: int | None) -> Layout:
        nodes = self._job.nodes
        name, _, total = self._given.get("-pe", "").partition(" ")
        if total:
            least = total.replace(",", "-").partition("-")[0]  # of a range
            return Layout(max(1, int(least) // nodes) if least.isdecimal() else 1)
        if (nodes, cpus) == (1, 1) and not name:
            return Layout(1)
        names = self._site.qconf("-spl").split()
        if name:
            check_name("Grid Engine", name, names, kind="parallel environment")
        wanted = [f"{key}={value}" for key, value in self._given.items() if self._selects(key)]
        filters = [*self._filters, "-l", ",".join([f"h_rt={self._job.walltime}", *wanted])]
        offers = self._site.offers([name] if name else names, nodes, filters)
        layout = choose_layout(offers, nodes, cpus)
        if layout:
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
        """Whether this request picks hosts by a value that does not change with their load."""
        resource = self._site.resources.get(name)
        return bool(resource and resource.relation == "==" and self._given[name])

    def _memory(self, slots: int, cpus: int) -> tuple[int | None, list[str]]:
        """Return what each node will have, and the directives that ask for it."""

        def multiplier(name: str) -> int:
            kind = self._site.resources[name].consumable
            return slots if kind == "YES" or (kind == "NO" and name.startswith("h_")) else 1

        def usable(name: str, text: str) -> int | None:
            size = (parse_size(text) or 0) * multiplier(name)
            if name == "h_vmem":
                size = max(size - unused, size // 2)
            return size or None

        unused = _UNUSED_PER_NODE + cpus * _UNUSED_PER_CPU
        counted = self._site.consumables(MEMORY)
        names = [counted[0].name] if counted else ["mem_free"]
        for item in counted[1:]:  # a default would apply if we left its resource out
            if item.requestable == "FORCED" or parse_size(item.default):
                names.append(item.name)
        given = [name for name in MEMORY if name in self._given.keys() & self._site.resources]
        memory = self._job.memory
        if given and (memory is None or names[0] in given):
            memory = usable(given[0], self._given[given[0]])
        elif memory is None or names[0] in self._skipped:
            defaults = (usable(item.name, item.default) for item in counted)
            return min(filter(None, defaults), default=memory), []
        if memory is None:
            return None, []
        lines = []
        for name in names:
            size = memory + unused if name == "h_vmem" else memory
            lines.append(f"-l {name}={mebibytes(math.ceil(size / multiplier(name)))}M")
        return memory, lines

    def _gpus(self, slots: int) -> list[str]:
        job = self._job
        if not job.gpus or self._given.keys() & set(GPUS):
            return []
        counted = self._site.consumables(GPUS)
        if not counted:
            raise self._no_gpus(f"it counts none of the resources {', '.join(GPUS)}")
        item = counted[0]
        if item.consumable == "JOB" and job.nodes > 1:
            raise self._no_gpus(f"{item.name} is counted on a job's first node only")
        share = job.gpus / slots if item.consumable == "YES" else job.gpus
        if share != int(share) and item.type != "DOUBLE":
            raise self._no_gpus(f"{item.name} is counted per slot, and a node has {slots} of those")
        return [f"-l {item.name}={share:g}"]

    def _no_gpus(self, problem: str) -> SubmissionRefused:
        return SubmissionRefused(
            f"gpus={self._job.gpus} cannot be asked of this Grid Engine: {problem}. Leave gpus "
            "out, and give the site's own request in gridengine_extra."
        )
