"""Grid Engine. It counts slots, not nodes, and each site names its own parallel environments and
memory resources, so `fit` reads the site's configuration to find directives that mean the same."""

import os
import pwd
import re
import shlex
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...base import files
from ...base.errors import ClusterError, InvalidRequest, SubmissionRefused, Unanswered, did_you_mean
from ...base.states import Cause, JobState, JobStatus
from ...base.units import MIB, count, format_hms, format_memory, mebibytes
from .. import runner
from ..dependents import Waiting
from ..system import BatchSystem, Job, Launcher, Mpi, own_mpiexec

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

#: What sites account memory in. Resident sizes first, since they are what `memory` means.
_MEMORY = ("m_mem_free", "mem", "mem_free", "ram_free", "h_rss", "virtual_free", "h_data", "h_vmem")
#: What a job's processes map and never touch, which h_vmem counts: for a node, and for each CPU.
_UNUSED_PER_NODE, _UNUSED_PER_CPU = 1024 * MIB, 256 * MIB
_GPUS = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
_SAME_OPTION = {"-wd": "-cwd", "-P": "-A", "h": "hostname", "mf": "mem_free", "vf": "virtual_free"}
_TRANSIENT = (
    r"unable to (contact|send message to) qmaster|failed receiving gdi request|commlib error"
)
#: These describe the submitter's job, and a new job has its own.
_OWN_VARIABLES = (
    r"SGE_.*(?<!_PORT)|JOB_(ID|NAME|SCRIPT)|PE(_HOSTFILE)?|N(SLOTS|HOSTS|QUEUES)|QUEUE"
    r"|REQNAME|REQUEST|RESTARTED|ENVIRONMENT|ARC|TMP"
)
#: The `failed` codes of accounting, from sge_status(5).
_NOT_STARTED, _OVER_A_LIMIT, _KILLED = range(26, 30), 37, 100


def legal_name(name: str) -> str:
    legal = re.sub(r"[^A-Za-z0-9_.+=-]", "_", name)[:200]
    return "_" + legal if re.match(r"[^A-Z_]|(NONE|ALL|TEMPLATE)$", legal, re.I) else legal


def _word(keyword: str, value: str) -> str:
    """Directives have no escapes, and a # ends one even within quotes."""
    if found := re.search(r"""[\s#"'\\]|^-""", value):
        raise InvalidRequest(f"{keyword}: Grid Engine cannot take {found[0]!r} in {value!r}")
    return value


def _number(job_id: str) -> str:
    """qdel and -hold_jid would read anything else as a name, or a pattern."""
    if not re.fullmatch(r"[1-9][0-9]*", job_id):
        raise InvalidRequest(f"{job_id!r} is not a Grid Engine job id")
    return job_id


def parse_size(text: str) -> int | None:
    """G is a power of 1024, and g a power of 1000."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?)([kmgt]?)", text, re.I | re.A)
    if not match:
        return None
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def parse_time(text: str) -> int | None:
    """Seconds, or [D:]H:M:S in which a field may be empty. None for INFINITY."""
    if not re.fullmatch(r"[0-9]+|[0-9]*(:[0-9]*){2,3}", text):
        return None
    fields = reversed(text.split(":"))
    return sum(int(f or 0) * scale for f, scale in zip(fields, (1, 60, 3600, 86400), strict=False))


def _settings(directive: str) -> Iterator[tuple[str, str]]:
    """Each option with its value, and each resource of -l as an option without a dash."""
    try:
        words = shlex.split(directive.partition("#")[0].replace("\\", "\\\\"))
    except ValueError as error:
        raise InvalidRequest(f"gridengine_extra: {directive!r}: {error}") from None
    if words and not words[0].startswith("-"):  # skip_directives=["h_rt", "notify"]
        words = ["-l", words[0], "-" + words[0]]
    starts = [k for k, word in enumerate(words) if re.match("-[A-Za-z]", word)]
    is_soft = False
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        option, value = words[start], " ".join(words[start + 1 : end])
        if option in ("-soft", "-hard"):
            is_soft = option == "-soft"
        elif is_soft and option in ("-l", "-q"):
            continue
        elif option == "-l":
            for name, _, amount in (item.partition("=") for item in value.split(",")):
                yield _SAME_OPTION.get(name.strip(), name.strip()), amount
        elif option in ("-ac", "-hold_jid") and value:  # these add to ours
            yield f"{option} {value}", value
        else:
            yield _SAME_OPTION.get(option, option), value


def exports(env: Mapping[str, str]) -> str:
    return runner.exports(env, _OWN_VARIABLES)


def _user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def _qstat(*options: str) -> "Element":
    from xml.etree import ElementTree

    out = runner.run(["qstat", "-xml", *options]).checked()
    try:
        root = ElementTree.fromstring(re.sub(r"[\x00-\x08\x0b-\x1f]", "", out[out.find("<") :]))
    except ElementTree.ParseError as error:
        raise Unanswered(f"qstat's reply is not XML ({error}): {out[:200]!r}") from None
    if root.tag != "job_info":  # it reports a lost master this way, with exit status 0
        raise Unanswered(" ".join("".join(root.itertext()).split()))
    return root


def _own_jobs(*options: str) -> list[tuple[str, "Element"]]:
    rows = _qstat("-u", _user(), "-s", "a", *options).iter("job_list")
    return [(row.findtext("JB_job_number", ""), row) for row in rows]


def parse_records(out: str) -> list[dict[str, str]]:
    """What `qstat -j` and qacct print: blocks of keys and values, which may go on indented."""
    records = []
    for block in re.split(r"^={20,}\n", out, flags=re.M)[1:]:
        pairs = re.findall(r"^(\w+(?: \w+)?)(?: +[0-9]+)?: +(.*(?:\n {8,}.*)*)", block, re.M)
        if not block.startswith("job_number:"):
            pairs = re.findall(r"^(\w+) +(.*)", block, re.M)
        records.append({key: re.sub(r"\n +", "\n", value.rstrip()) for key, value in pairs})
    return records


def _details(ids: Collection[str]) -> dict[str, dict[str, str]]:
    """The listing shows neither a job's token nor why it waits."""
    if not ids:
        return {}
    reply = runner.run(["qstat", "-j", ",".join(sorted(ids))])
    if "jobs do not exist" in reply.complaint and not reply.out.startswith("="):
        return {}
    records = parse_records(reply.checked())
    if not records:
        raise Unanswered(f"qstat -j: {reply.complaint}")
    return {record["job_number"]: record for record in records if "job_number" in record}


def _mark(details: dict[str, str]) -> str:
    return f"{details.get('context', '')} {details.get('cwd', '')}"


def parse_state(letters: str, details: dict[str, str]) -> JobStatus:
    seen = JobStatus(
        JobState.UNKNOWN, reason=letters, mark=_mark(details), directory=details.get("cwd")
    )
    if "d" in letters:
        return seen._replace(state=JobState.ENDING, reason="being deleted")
    if "E" in letters:
        error = re.sub(r"^.*?\]: (error: )?", "", details.get("error reason", "in an error state"))
        if "can't chdir" in error:
            error = f"its workdir is not visible from the nodes\n{error}"
        return seen._replace(state=JobState.QUEUED, reason=f"{letters}: {error}", hopeless=True)
    if "q" in letters:
        why = details.get("scheduling info", "").splitlines()
        reason = "; ".join(line for line in why[:3] if not line.startswith("(Collecting"))
        if "h" in letters:
            reason = "Dependency" if details.get("jid_predecessor_list") else "held"
        return seen._replace(state=JobState.QUEUED, reason=reason)
    if set(letters) & set("rtsST"):
        reason = "suspended" if set(letters) & set("sST") else ""
        return seen._replace(state=JobState.RUNNING, reason=reason)
    return seen


def parse_ending(record: dict[str, str]) -> JobStatus:
    def leading(key: str) -> int:
        return int(match[0]) if (match := re.match("[0-9]+", record.get(key, ""))) else 0

    failed, status = leading("failed"), leading("exit_status")
    limit = re.search(r"\bh_rt=([0-9:]+)", record.get("category", ""))
    is_late = limit and leading("ru_wallclock") + 1 >= (parse_time(limit[1]) or 0)
    if not failed and not status:
        return JobStatus(JobState.ENDED, Cause.FINISHED)
    if failed in _NOT_STARTED:
        cause = Cause.COULD_NOT_START
    elif failed in (_OVER_A_LIMIT, _KILLED) and is_late:
        cause = Cause.WALLTIME
    elif failed == _OVER_A_LIMIT:  # without h_rt of our own, it may be the queue's
        cause = Cause.OUT_OF_MEMORY if limit else Cause.CRASH
    else:
        cause = Cause.CANCELLED if failed == _KILLED and status in (137, 140) else Cause.CRASH
    why = f", failed {' '.join(record['failed'].split())}" if failed else ""
    return JobStatus(JobState.ENDED, cause, f"exit status {status}{why}")


def parse_hosts(text: str) -> Counter[str]:
    """The slots on each host in PE_HOSTFILE, which has a line for each queue there."""
    hosts: Counter[str] = Counter()
    for host, slots in re.findall(r"^(\S+) +([0-9]+)", text, re.M):
        hosts[host] += int(slots)
    return hosts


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


class _Site:
    """The configuration, each part read at most once. Raises Unanswered."""

    def __init__(self) -> None:
        self._replies: dict[tuple[str, ...], str] = {}

    def qconf(self, *options: str) -> str:
        if options not in self._replies:
            reply = runner.run(["qconf", *options])
            is_empty = re.match(r"no .* defined", reply.complaint)
            self._replies[options] = "" if is_empty else reply.checked()
        return self._replies[options]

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
            if re.fullmatch(r"[\w.+-]+", name) and name not in queues:
                raise SubmissionRefused(
                    f"There is no queue {name!r}{did_you_mean(name, queues) or '.'} "
                    f"Grid Engine has: {', '.join(queues)}."
                )

    def queues(self, *filters: str) -> list[list[Host]]:
        found: dict[str, list[Host]] = {}
        listing = _qstat("-f", "-F", "h_rt", "-s", "r", "-u", _user(), "-U", _user(), *filters)
        for row in listing.iter("Queue-List"):
            queue, _, host = row.findtext("name", "").partition("@")
            slots, used = (int(row.findtext(key, "0")) for key in ("slots_total", "slots_used"))
            longest = parse_time(row.findtext("resource[@name='h_rt']", ""))
            free = -1 if row.findtext("state") else slots - used
            if slots:
                found.setdefault(queue, []).append(Host(host, slots, free, longest))
        return list(found.values())

    def offers(self, names: Sequence[str], nodes: int, filters: Sequence[str]) -> list[Offer]:
        offers = []
        for name in names:
            values = dict(re.findall(r"^(\w+) +(\S+)", self.qconf("-sp", name), re.M))
            if nodes == 1 or values.get("control_slaves") == "TRUE":  # else no rank can start
                queues = self.queues("-pe", name, *filters)
                offers += [Offer(name, values["allocation_rule"], hosts) for hosts in queues]
        return offers


class _Fitting:
    """Finds the directives that give one job what it asks for on this site."""

    def __init__(self, site: _Site, job: Job, given: dict[str, str], skipped: set[str]) -> None:
        self._site, self._job, self._given, self._skipped = site, job, given, skipped
        queue = given.get("-q") or job.queue
        self._filters = ["-q", queue] if queue else []
        if queue:
            site.check_queue(queue)

    def max_walltime(self) -> int | None:
        limits = [host.longest for hosts in self._site.queues(*self._filters) for host in hosts]
        return max(filter(None, limits), default=None) if all(limits) else None

    def job(self) -> Job:
        job, site = self._job, self._site
        if (longest := self.max_walltime()) and job.walltime > longest:
            raise SubmissionRefused(
                f"walltime={format_hms(job.walltime)} is above the queue's limit, "
                f"{format_hms(longest)}, so the job would never start. Ask for less, or choose "
                "another queue."
            )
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
            for job_id, details in _details(self._job.after).items():
                if "mpicluster=" not in _mark(details):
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
        if name and name not in names:
            raise SubmissionRefused(
                f"There is no parallel environment {name!r}{did_you_mean(name, names) or '.'} "
                f"Grid Engine has: {', '.join(names)}."
            )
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
        counted = self._site.consumables(_MEMORY)
        # One with a default would bite if we left it out.
        names = [item.name for item in counted[:1]] + [
            item.name
            for item in counted[1:]
            if item.requestable == "FORCED" or parse_size(item.default)
        ] or ["mem_free"]
        given = [name for name in _MEMORY if name in self._given.keys() & self._site.resources]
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
        if not job.gpus or self._given.keys() & set(_GPUS):
            return []
        for item in self._site.consumables(_GPUS)[:1]:
            share = job.gpus / (slots if item.consumable == "YES" else 1)
            if item.consumable == "JOB" and job.nodes > 1:
                problem = f"{item.name} is counted on a job's first node only"
            elif share % 1 and item.type != "DOUBLE":
                problem = f"{item.name} is counted per slot, and a node has {slots} of those"
            else:
                return [f"-l {item.name}={share:g}"]
            break
        else:
            problem = f"it counts none of the resources {', '.join(_GPUS)}"
        raise SubmissionRefused(
            f"gpus={job.gpus} cannot be asked of this Grid Engine: {problem}. Leave gpus out, "
            "and give the site's own request in gridengine_extra."
        )


class GridEngine(BatchSystem):
    name = "gridengine"
    prefix = "#$"
    #: Accounting is written every 15 s by default.
    settle_time = 20.0

    def own_directives(self, job: Job) -> list[str]:
        if found := re.search(r"\$(HOME|USER|HOSTNAME|JOB_ID|JOB_NAME|TASK_ID)", str(job.folder)):
            raise InvalidRequest(f"workdir: Grid Engine would expand the {found[0]} in its path")
        account = job.account and _word("account", job.account)
        lines = [
            f"-N {legal_name(job.name)}",
            job.queue and f"-q {_word('queue', job.queue)}",
            *(self._guesses(job, account) if job.site is None else job.site),
            f"-l h_rt={format_hms(job.walltime)}",
            job.after and f"-hold_jid {','.join(map(_number, job.after))}",
            "-S /bin/bash",
            "-cwd",  # `submit` names the folder, since a directive cannot hold every path
            job.folder and not self._moves_away(job) and "-o log",
            "-j y",
            "-r n",
            "-notify",  # a signal before the SIGKILL, so that the job can write its record
            job.token and f"-ac mpicluster={job.token}",
        ]
        return [line for line in lines if isinstance(line, str) and line]

    def _guesses(self, job: Job, account: str | None) -> list[str]:
        """For a script that is rendered where Grid Engine cannot be asked."""
        name = self._given(job).get("-pe", "").partition(" ")[0]
        slots = job.nodes * (job.cpus or 1)
        lines = [
            (slots > 1 or name) and f"-pe {name or 'mpi'} {slots}",
            job.memory and f"-l mem_free={mebibytes(job.memory)}M",
            job.whole_nodes and "-l exclusive=true",
            job.gpus and f"-l gpu={job.gpus}",
            account and f"-A {account}",
        ]
        return [line for line in lines if isinstance(line, str) and line]

    def options_in(self, directive: str) -> set[str]:
        return {name for name, _ in _settings(directive)}

    def user_directives(self, job: Job) -> list[str]:
        """A lone `-pe NAME` only chooses the environment: the number of slots is ours."""
        lines = super().user_directives(job)
        return [line for line in lines if not re.fullmatch(r"-pe +\S+", line)]

    def _given(self, job: Job) -> dict[str, str]:
        lines = [line.partition("#")[0] for line in super().user_directives(job)]
        return dict(_settings(" ".join(lines)))

    def _moves_away(self, job: Job) -> bool:
        return "-cwd" in self._given(job)

    def _fitting(self, site: _Site, job: Job) -> _Fitting:
        skipped = {name for line in job.skip for name in self.options_in(line)}
        return _Fitting(site, job, self._given(job), skipped)

    def max_walltime(self, job: Job) -> int | None:
        with suppress(Unanswered):
            return self._fitting(_Site(), job).max_walltime()
        return None

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        jobs = [self._checked(job) for job in jobs]
        site = _Site()
        try:
            fitted = [self._fitting(site, job).job() for job in jobs]
            for job in fitted:
                self._verify(site, job)
        except Unanswered as error:
            print(
                f"mpicluster: Grid Engine cannot be asked how the site names its parallel "
                f"environments and resources, so the script only guesses: {error}",
                file=sys.stderr,
            )
            return jobs
        return fitted

    def _checked(self, job: Job) -> Job:
        self.own_directives(job)
        given = self._given(job)
        if "-t" in given:
            raise InvalidRequest("gridengine_extra: set the number of nodes with nworkers, not -t")
        if given.get("-sync", "n").lower().startswith("y"):
            raise InvalidRequest("gridengine_extra: with -sync, qsub would not return in time")
        return job._replace(walltime=parse_time(given.get("h_rt", "")) or job.walltime)

    def _verify(self, site: _Site, job: Job) -> None:
        """Otherwise Grid Engine takes a job that can never run, and keeps it for ever."""
        script = "\n".join([*self.directives(job._replace(folder=None, after=())), "true", ""])
        if not site.consumables(["mem_free"]):  # then it is a load, which this check cannot see
            script = re.sub(r"\b(mem_free|mf)=", "mem_total=", script)
        reply = runner.run(["qsub", "-w", "v"], stdin=script)
        if reply.status == 0 or "found suitable queue" in reply.out:
            return
        if re.search(_TRANSIENT, reply.complaint):
            raise Unanswered(reply.complaint)
        for name in re.findall(r"requests unknown resource \((\w+)\)", reply.complaint):
            if not site.consumables([name]):
                return  # another load
        lines = [line for line in reply.complaint.splitlines() if line != "Exiting."]
        memory = f" and memory={format_memory(job.memory)}" if job.memory else ""
        raise SubmissionRefused(
            f"Grid Engine would never start a job of {count(job.nodes, 'node')} with "
            f"{count(job.cpus or 1, 'CPU')}{memory}:\n" + "\n".join(lines[:6])
        )

    def submit(self, job: Job, script: Path) -> str:
        if job.site is None:  # a guess must not run
            _Site().qconf("-sql")
            raise Unanswered("Grid Engine did not answer when it was asked for its configuration")
        assert job.folder
        try:
            files.replace(job.folder / "environment", exports(runner.environment()))
        except OSError as error:
            raise SubmissionRefused(f"Cannot write the job's environment: {error}") from None
        place = [] if self._moves_away(job) else ["-wd", str(job.folder)]
        reply = runner.run(["qsub", "-terse", *place, str(script)], timeout=runner.SUBMIT_TIMEOUT)
        ids: list[str] = re.findall(r"^(?:Your job )?([0-9]+)(?: \(.*submitted)?$", reply.out, re.M)
        if reply.status == 0 and ids:
            return ids[-1]
        if reply.status <= 0 or re.search(_TRANSIENT, reply.complaint):
            raise Unanswered(reply.complaint)
        complaint = reply.complaint.removesuffix("\nExiting.")
        raise SubmissionRefused(f"Grid Engine refused the job:\n{complaint}")

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        states = {id: row.findtext("state", "") for id, row in _own_jobs()}
        # Only this says that a job is gone: the user's sge_qstat file can filter the listing.
        return {id: parse_state(states.get(id, ""), row) for id, row in _details(ids).items()}

    def find(self, token: str) -> str | None:
        details = _details({id for id, _ in _own_jobs()})
        return next((id for id, row in details.items() if token in _mark(row)), None)

    def history(self, job_id: str, token: str) -> JobStatus | None:
        """Accounting does not keep the token, so this is the newest job with the id."""
        owner = ["-o", _user()] if token else []
        reply = runner.run(["qacct", "-m", *owner, "-j", _number(job_id)])
        if "usage: qacct" in reply.out + reply.err:  # no -m, which leaves out the ranks' records
            reply = runner.run(["qacct", *owner, "-j", job_id])
        records = parse_records(reply.out)
        if not records:
            return None
        newest = [row for row in records if row.get("qsub_time") == records[-1].get("qsub_time")]
        tasks = [parse_ending(row) for row in {row.get("taskid"): row for row in newest}.values()]
        return next((seen for seen in tasks if seen.cause is not Cause.FINISHED), tasks[0])

    def cancel(self, job_id: str) -> None:
        reply = runner.run(["qdel", _number(job_id)])
        if not re.search("does not exist|already in deletion", reply.out + reply.err):
            reply.checked()

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        """Grid Engine has turned names and patterns into ids. An array stands for its tasks."""
        parents: dict[str, set[str]] = {}
        for id, row in _own_jobs("-r"):
            if "q" in row.findtext("state", ""):
                found = [*row.iter("predecessor_jobs"), *row.iter("ad_predecessor_jobs")]
                parents.setdefault(id, set()).update(item.text or "" for item in found)
        return [Waiting(id, frozenset(own)) for id, own in parents.items()]

    def _granted_hosts(self, job: Job) -> list[str]:
        path = os.environ.get("PE_HOSTFILE")
        granted = parse_hosts(files.read_text(Path(path)) or "") if path else Counter()
        granted = granted or Counter({os.uname().nodename: int(os.environ.get("NSLOTS", 1))})
        able = [host for host, slots in granted.items() if slots >= (job.cpus or 1)]
        if len(able) < job.nodes and (job.nodes > 1 or path):
            shown = ", ".join(f"{slots} on {host}" for host, slots in granted.items())
            raise ClusterError(
                f"Grid Engine granted slots as {shown}, not {job.cpus or 1} on each of "
                f"{count(job.nodes, 'node')}. Submit it again, or name a parallel environment with "
                'a fixed allocation_rule in gridengine_extra="-pe NAME"'
            )
        return able[: job.nodes]

    def launcher(self, job: Job, mpi: Mpi) -> Launcher:
        hosts = ",".join(self._granted_hosts(job))
        command = [own_mpiexec(mpi), "-n", str(job.nodes)]
        if mpi.is_open_mpi:
            command += ["--map-by", "node", "--bind-to", "none"]
            command += ["--host", hosts] if "PE_HOSTFILE" in os.environ else []
        elif "PE_HOSTFILE" in os.environ:
            launcher = "-bootstrap" if mpi.vendor == "Intel MPI" else "-launcher"
            command += [launcher, "sge", "-hosts", hosts, "-ppn", "1"]
        # -notify announces a suspension with USR1, which mpiexec passes on.
        return Launcher([*command, "/bin/sh", "-c", 'trap "" USR1; exec "$@"', "rank"])


SYSTEM = GridEngine()
