"""PBS Professional and OpenPBS. Torque is another dialect.

Replies are read as `qstat -f -w` text, since an odd variable in a job makes the JSON invalid.
"""

import os
import pwd
import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ...base import files
from ...base.errors import InvalidRequest, SubmissionRefused, Unanswered, did_you_mean
from ...base.states import Cause, JobState, JobStatus
from ...base.units import MIB, format_hms, format_memory, mebibytes
from .. import runner
from ..dependents import Waiting
from ..system import BatchSystem, Job, Launcher, Mpi, own_mpiexec

_LIVE_STATES = {
    **dict.fromkeys("QHWT", JobState.QUEUED),
    **dict.fromkeys("RBSU", JobState.RUNNING),
    "E": JobState.ENDING,
}
#: An exit status below zero is PBS's own.
_EXIT_STATUSES = {
    0: Cause.FINISHED,
    -29: Cause.WALLTIME,
    **dict.fromkeys([-26, -27], Cause.OUT_OF_MEMORY),
    **dict.fromkeys([-4, -14, -20, -30], Cause.NODE_FAILURE),
    **dict.fromkeys([-1, -2, -3, -10, -13, -16, -17, -21, -22, -23], Cause.COULD_NOT_START),
}
_DELETED_SUBSTATE = "91"
_HOLDS = {"u": "Held by the user", "o": "Held by an operator", "s": "Held by the system"}
_HOPELESS = r"Can Never Run|job held, too many failed attempts"
_GONE = r"Unknown Job Id|Job has finished"
_TRANSIENT = r"cannot connect to server|End of File|Premature end|Protocol failure|timed out"
_TOKEN = "MPICLUSTER_PBS_TOKEN"
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
#: What belongs to one job, node or shell, and so is not passed on to a new job.
_OWN_VARIABLES = (
    r"PBS_(JOB|NODE|TASKNUM|MOMPORT|ARRAY|QUEUE|ACCOUNT|ENVIRONMENT|O_).*|NCPUS|ENVIRONMENT"
)
_FLAGS = "fhIVXz"
#: Stands in for ssh, which nodes often refuse. pbs_tmrsh alone runs no shell, as mpiexec expects.
_AGENT = """#!/bin/sh
host=$1; shift
exec {tmrsh} "$host" /usr/bin/env "PATH=$PATH" ${{LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"}} /bin/sh -c "$*"
"""  # noqa: E501

Attributes = Mapping[str, str]


def quote(value: str) -> str:
    """For qsub's own parser, in which nothing is special within single quotes, as in a shell."""
    return shlex.quote(value)


def legal_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_+.-]+", "_", name).lstrip("+.-")[:230] or "dask_job"


def parse_size(text: str) -> int | None:
    """Powers of 1024, of bytes or of words."""
    match = re.fullmatch(r"([0-9]+)([kmgtp]?)([bw]?)", text.lower())
    if not match:
        return None
    scale: int = 1024 ** " kmgtp".index(match[2] or " ")
    return int(match[1]) * scale * (8 if match[3] == "w" else 1)


def parse_seconds(text: str) -> int | None:
    """[[H:]M:]S, so a bare number is seconds."""
    if not re.fullmatch(r"[0-9]+(:[0-9]+){0,2}", text):
        return None
    return sum(int(n) * s for n, s in zip(text.split(":")[::-1], (1, 60, 3600), strict=False))


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else None


def _checked_id(job_id: str) -> str:
    if not re.fullmatch(r"[0-9]+(\[[0-9]*\])?(\.[\w.-]+)?(@[\w.-]+)?", job_id, re.ASCII):
        raise InvalidRequest(f"{job_id!r} is not a PBS job id")
    return job_id


def _short(job_id: str) -> str:
    """`17.pbs1`, however the server's name is spelt."""
    return ".".join(job_id.partition("@")[0].split(".")[:2])


def _settings(directive: str) -> Iterator[tuple[str, str]]:
    """Each option with its value. What -l and -W set goes by its own name, such as `select`."""
    lexer = shlex.shlex(directive, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escapedquotes = True, "", ""
    try:
        words = iter(list(lexer))
    except ValueError as error:
        raise InvalidRequest(f"pbs_extra: {directive!r}: {error}") from None
    for word in words:
        if not re.match(r"-\w", word):  # skip_directives=["place", "A"]
            yield (f"-{word}" if len(word) == 1 else word.lstrip("-")), ""
            continue
        option, value = word[:2], word[2:] or ("" if word[1] in _FLAGS else next(words, ""))
        if option not in ("-l", "-W"):
            yield option, value
            continue
        for setting in value.split(","):
            name, _, value = setting.partition("=")
            yield name.strip(), value


def parse_records(out: str) -> dict[str, dict[str, str]]:
    """Jobs, queues, servers or nodes by name, each with its attributes."""
    records: dict[str, dict[str, str]] = {}
    record: dict[str, str] = {}
    for line in out.replace("\n\t", "").split("\n"):
        if match := re.fullmatch(r"(?:Job Id: |Queue: |Server: )?(\S+)", line):
            record = records[match[1]] = {}
        elif match := re.fullmatch(r" +(\S+) = (.*)", line):
            record[match[1]] = match[2]
    return records


def parse_jobs(reply: runner.Reply) -> dict[str, dict[str, str]]:
    """qstat fails if any one job is gone, but still shows the others."""
    complaints = reply.err.strip().splitlines()
    if reply.status and not (complaints and all(re.search(_GONE, line) for line in complaints)):
        raise Unanswered(reply.complaint)
    jobs = {id: job for id, job in parse_records(reply.out).items() if "job_state" in job}
    if not jobs and not reply.status:  # such as the qstat of another batch system
        raise Unanswered(f"qstat showed no job, and no error: {reply.complaint[:200]}")
    return {_short(id): job for id, job in jobs.items()}


def _jobs(ids: Sequence[str], *options: str) -> dict[str, dict[str, str]]:
    command = ["qstat", *options, "-f", "-w", *map(_checked_id, ids)]
    return parse_jobs(runner.run(command)) if ids else {}


def _own_jobs(*options: str) -> dict[str, dict[str, str]]:
    """By their full ids. `qstat -f -u` would print a table instead."""
    user = pwd.getpwuid(os.getuid()).pw_name
    out = runner.run(["qselect", "-u", user, *options]).checked()
    ids = re.findall(r"^[0-9]+(?:\[\])?\.\S+$", out, re.MULTILINE)
    jobs = {}
    for start in range(0, len(ids), 1000):
        jobs.update(_jobs(ids[start : start + 1000]))
    return {id: jobs[_short(id)] for id in ids if _short(id) in jobs}


def parse_submission(out: str) -> str | None:
    ids = re.findall(r"^\s*([0-9]+\.[A-Za-z][\w.-]*)\s*$", out, re.MULTILINE)
    return ids[-1] if ids else None


def parents_of(job: Attributes) -> list[str]:
    """From `afterok:14.login@login:15.login@login,beforeany:20.login@login`."""
    entries = [entry for entry in job.get("depend", "").split(",") if entry.startswith("after")]
    # The colon before a server's port is escaped.
    return re.findall(r"(?<!\\):([0-9]+(?:\[\])?\.[\w.-]+)", ",".join(entries), re.ASCII)


def _cause(job: Attributes) -> Cause:
    status = _number(job.get("Exit_status", ""))
    if re.search("terminated by Scheduler@|preempted", job.get("comment", "")):
        return Cause.PREEMPTED
    if status and status in _EXIT_STATUSES:
        return _EXIT_STATUSES[status]
    # With no status it never ran: someone deleted it, or PBS did, over a dependency.
    if status is None or job.get("substate") == _DELETED_SUBSTATE:
        return Cause.CANCELLED
    return _EXIT_STATUSES.get(status, Cause.CRASH)


def _expected_start(job: Attributes) -> str | None:
    with suppress(ValueError):
        return datetime.strptime(job.get("estimated.start_time", ""), "%c").isoformat()
    return None


def parse_state(job: Attributes) -> JobStatus:
    letter, comment = job.get("job_state", ""), job.get("comment", "")
    state = _LIVE_STATES.get(letter, JobState.UNKNOWN)
    if letter in ("F", "X"):
        status = f" (Exit_status {job['Exit_status']})" if "Exit_status" in job else ""
        seen = JobStatus(JobState.ENDED, _cause(job), f"{comment}{status}".strip())
    elif state is JobState.QUEUED:
        hopeless = bool(re.match(_HOPELESS, comment))
        if letter == "H" and not hopeless:
            hold = job.get("Hold_Types", "")[:1]
            comment = "Dependency" if hold == "s" and parents_of(job) else _HOLDS.get(hold, "Held")
        seen = JobStatus(state, None, comment, hopeless, _expected_start(job))
    else:
        words = {"R": "", "S": "Suspended", "U": "Suspended", "E": "Exiting"}
        seen = JobStatus(state, reason=words.get(letter, f"state {letter}"))
    token = re.search(rf"(?:^|(?<!\\),){_TOKEN}=([\w-]+)", job.get("Variable_List", ""))
    return seen._replace(mark=token[1] if token else "")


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
            cpus[host] += _number(vnode.get("resources_available.ncpus", "")) or 0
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
    try:
        return parse_records(runner.run(command).checked())
    except Unanswered:
        return {}


def exports(env: Mapping[str, str], without: Collection[str] = ()) -> str:
    return runner.exports(env, _OWN_VARIABLES, without)


def _agent() -> str:
    """In the job's TMPDIR, which PBS removes."""
    beside_qsub = os.path.dirname(os.path.realpath(shutil.which("qsub") or "/opt/pbs/bin/qsub"))
    tmrsh = shutil.which("pbs_tmrsh") or shutil.which("pbs_tmrsh", path=beside_qsub)
    if tmrsh is None:
        raise InvalidRequest(
            "pbs_tmrsh, which starts the ranks on the other nodes, is not on the PATH. "
            "Add it in job_extra, or set launcher"
        )
    with tempfile.NamedTemporaryFile("w", prefix="mpicluster-rsh-", delete=False) as file:
        file.write(_AGENT.format(tmrsh=shlex.quote(tmrsh)))
    os.chmod(file.name, 0o700)
    return file.name


class PBS(BatchSystem):
    name = "pbs"
    prefix = "#PBS"
    log_signs = (
        (Cause.OUT_OF_MEMORY, r"PBS: job killed: v?mem .* exceeded limit"),
        (Cause.OUT_OF_MEMORY, r"Cgroup mem(sw|ory)? limit exceeded"),
        (Cause.WALLTIME, r"PBS: job killed: walltime .* exceeded limit"),
        (Cause.NODE_FAILURE, r"^PBS cannot reach all of the job's nodes"),  # from our template
    )

    def own_directives(self, job: Job) -> list[str]:
        skipped = {name for line in job.skip for name in self.options_in(line)}
        chunk = {
            "ncpus": job.cpus,
            "mpiprocs": 1,
            "mem": job.memory and f"{mebibytes(job.memory)}mb",
            "ngpus": job.gpus,
        }
        resources = [f"{key}={n}" for key, n in chunk.items() if n and key not in skipped]
        after = ":".join(map(_checked_id, job.after))
        lines = [
            f"-N {legal_name(job.name)}",
            job.account and f"-A {quote(job.account)}",
            job.queue and f"-q {quote(job.queue)}",
            "-l select=" + ":".join([str(job.nodes), *resources]),
            "-l place=scatter" + (":exclhost" if job.whole_nodes else ""),
            f"-l walltime={format_hms(job.walltime)}",
            after and f"-W depend=afterok:{after}",
            "-j oe",
            # The script writes the log. PBS would overwrite it with its own copy at the end.
            job.folder and "-o /dev/null",
            "-S /bin/bash",
            "-r n",
            # PBS shows these variables to every user, so `submit` uses a private file instead.
            not job.folder and "-V",
        ]
        return [line for line in lines if isinstance(line, str) and line]

    def options_in(self, directive: str) -> set[str]:
        return {name for name, _ in _settings(directive)}

    def _user_settings(self, job: Job) -> dict[str, str]:
        return dict(pair for line in self.user_directives(job) for pair in _settings(line))

    def directives(self, job: Job) -> list[str]:
        settings = self._user_settings(job)
        if job.after and "depend" in settings:
            raise InvalidRequest(
                "pbs_extra: PBS takes one list of dependencies, so this would replace after=. "
                "Give them all in one place"
            )
        if any("-v" in self.options_in(line) for line in job.skip):
            raise InvalidRequest("-v cannot be skipped, as the job is recognised by a variable")
        # Only the last -v counts, so ours repeats the user's.
        variables = ",".join(filter(None, [f"{_TOKEN}={job.token}", settings.get("-v")]))
        return [*super().directives(job), f"{self.prefix} -v {quote(variables)}"]

    def _queue(
        self, job: Job, queues: Mapping[str, Attributes], server: Attributes
    ) -> tuple[str, Attributes]:
        """Its name, and its attributes over the server's. None for a queue of another server."""
        name = self._user_settings(job).get("-q") or job.queue or server.get("default_queue", "")
        if not name or "@" in name or not queues:
            return name, {}
        if name not in queues:
            raise SubmissionRefused(
                f"There is no queue {name!r}{did_you_mean(name, queues) or '.'} "
                f"PBS has: {', '.join(queues)}."
            )
        # The server's limits hold only where the queue in which the job ends up has none.
        is_routed = queues[name].get("queue_type", "").lower().startswith("r")
        return name, {**({} if is_routed else server), **queues[name]}

    def _site(self) -> tuple[Mapping[str, Attributes], Attributes]:
        queues = _describe("qstat", "-Q", "-f", "-w")
        servers = _describe("qstat", "-B", "-f", "-w") if queues else {}
        return queues, next(iter(servers.values()), {})

    def max_walltime(self, job: Job) -> int | None:
        return parse_seconds(self._queue(job, *self._site())[1].get("resources_max.walltime", ""))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        site = self._site()
        vnodes, fitted = None, []
        for job in map(self._as_overridden, jobs):
            name, queue = self._queue(job, *site)
            is_sized = "select" in self._user_settings(job) or (job.cpus and job.memory)
            if queue and job.whole_nodes and not is_sized:
                vnodes = _describe("pbsnodes", "-a", "-v") if vnodes is None else vnodes
                job = self._filling(job, queue, *usual_node(vnodes, name, queue))
            elif job.memory is None:
                job = job._replace(memory=parse_size(queue.get("default_chunk.mem", "")))
            self._check_limits(job, name, queue)
            fitted.append(job)
        return fitted

    def _as_overridden(self, job: Job) -> Job:
        settings = self._user_settings(job)
        if "-J" in settings or "-I" in settings:
            raise InvalidRequest("pbs_extra: a cluster cannot be an array or an interactive job")
        job = job._replace(walltime=parse_seconds(settings.get("walltime", "")) or job.walltime)
        if "select" not in settings:
            return job
        chunks = [chunk.split(":") for chunk in settings["select"].split("+")]
        if sum(_number(chunk[0]) or 1 for chunk in chunks) != job.nodes:
            raise InvalidRequest(
                f"pbs_extra: select must ask for one chunk for each node, {job.nodes} in all; "
                "set their number with nworkers"
            )
        asked = [dict(item.partition("=")[::2] for item in chunk) for chunk in chunks]
        return job._replace(
            cpus=min(_number(chunk.get("ncpus", "")) or 0 for chunk in asked) or None,
            memory=min(parse_size(chunk.get("mem", "")) or 0 for chunk in asked) or None,
            gpus=min(_number(chunk.get("ngpus", "")) or 0 for chunk in asked) or None,
            exclusive=job.whole_nodes,
        )

    def _filling(self, job: Job, queue: Attributes, cpus: int, memory: int) -> Job:
        """PBS has no word for all of a node, and may confine even an exclusive job to its chunk."""
        if most_cpus := _number(queue.get("resources_max.ncpus", "")):
            cpus = min(cpus, most_cpus // job.nodes)
        if most_memory := parse_size(queue.get("resources_max.mem", "")):
            memory = min(memory, most_memory // job.nodes)
        return job._replace(
            cpus=job.cpus or cpus or None,
            memory=job.memory or memory // MIB * MIB or None,
            exclusive=True,
        )

    def _check_limits(self, job: Job, name: str, queue: Attributes) -> None:
        """qsub would refuse these too, but a ladder's later rungs only when they are needed."""
        nodes = f" on each of {job.nodes} nodes" if job.nodes > 1 else ""
        memory = job.memory or 0
        for resource, parse, total, asked in (
            ("walltime", parse_seconds, job.walltime, f"walltime={format_hms(job.walltime)}"),
            ("nodect", _number, job.nodes, f"nworkers={job.nodes}"),
            ("ncpus", _number, job.nodes * (job.cpus or 0), f"cpus_per_task={job.cpus}{nodes}"),
            ("ngpus", _number, job.nodes * (job.gpus or 0), f"gpus={job.gpus}{nodes}"),
            ("mem", parse_size, job.nodes * memory, f"memory={format_memory(memory)}{nodes}"),
        ):
            limit = queue.get(f"resources_max.{resource}", "")
            if (most := parse(limit)) is not None and total > most:
                raise SubmissionRefused(
                    f"{asked} is above the limit of queue {name}, {resource}={limit} for a job, "
                    "so the job would never start. Ask for less, or choose another queue."
                )

    def submit(self, job: Job, script: Path) -> str:
        env = runner.environment(("PBS_DPREFIX",))
        if job.folder:
            given = re.findall(r"(?:^|,) *(\w+)=", self._user_settings(job).get("-v", ""))
            try:
                files.replace(job.folder / "environment", exports(env, given))
            except OSError as error:
                raise SubmissionRefused(f"Cannot write the job's environment: {error}") from None
        # Without -f, qsub leaves a process behind to speed up the next one.
        reply = runner.run(["qsub", "-f", str(script)], env=env, timeout=runner.SUBMIT_TIMEOUT)
        if reply.status == 0 and (job_id := parse_submission(reply.out)):
            return job_id
        if reply.status <= 0 or re.search(_TRANSIENT, reply.complaint):
            raise Unanswered(reply.complaint)
        raise SubmissionRefused(f"PBS refused the job:\n{reply.complaint}")

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """Without -x, which shows nothing at all where history is off."""
        listed = _jobs(sorted(ids))
        jobs = {id: listed[_short(id)] for id in ids if _short(id) in listed}
        seen = {id: parse_state(job) for id, job in jobs.items()}
        for id, parent in self._stranded(jobs, listed).items():
            reason = f"job {parent}, which it waits for, was deleted before it ran"
            seen[id] = seen[id]._replace(reason=reason, hopeless=True)
        return seen

    def _stranded(self, jobs: Mapping[str, Attributes], listed: Collection[str]) -> dict[str, str]:
        """PBS holds a job for ever if its parent is deleted before it ran."""

        def missing(job: Attributes, present: Collection[str]) -> list[str]:
            parents = parents_of(job) if job.get("job_state") == "H" else []
            return [parent for parent in parents if _short(parent) not in present]

        doubted = {id: gone for id, job in jobs.items() if (gone := missing(job, listed))}
        parents = sorted({parent for gone in doubted.values() for parent in gone})
        try:
            present = {*listed, *_jobs(parents)}
            # A parent that ended just now has released or deleted its dependents: look again.
            again = _jobs([id for id in doubted if missing(jobs[id], present)])
        except Unanswered:  # a parent's server may be another, and down
            return {}
        return {id: lost for id in doubted for lost in missing(again.get(_short(id), {}), present)}

    def find(self, token: str) -> str | None:
        return next((id for id, job in _own_jobs().items() if parse_state(job).mark == token), None)

    def history(self, job_id: str, token: str) -> JobStatus | None:
        reply = runner.run(["qstat", "-x", "-f", "-w", _checked_id(job_id)])
        if "not configured to maintain job history" in reply.err:
            return None
        seen = parse_state(parse_jobs(reply).get(_short(job_id), {}))
        return seen if seen.state is JobState.ENDED and token in ("", seen.mark) else None

    def cancel(self, job_id: str) -> None:
        reply = runner.run(["qdel", _checked_id(job_id)])
        if not re.search(f"{_GONE}|invalid for state of job", reply.err):
            reply.checked()

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        jobs = _own_jobs("-s", "H")
        full = {_short(id): id for id in (*jobs, *ids)}
        return [
            Waiting(id, frozenset(full.get(_short(parent), parent) for parent in parents))
            for id, job in jobs.items()
            if (parents := parents_of(job))
        ]

    def launcher(self, job: Job, mpi: Mpi) -> Launcher:
        command = [own_mpiexec(mpi), "-n", str(job.nodes)]
        if "/pals/" in os.path.realpath(command[0]):  # HPE Cray's, which knows PBS
            return Launcher([*command, "--ppn", "1", "--cpu-bind", "none"])
        hosts = ",".join(dict.fromkeys(Path(os.environ["PBS_NODEFILE"]).read_text().split()))
        # Each node has its own devices, and its own place in the job.
        own = ("PBS_", "HOSTNAME", *_GPU_VARIABLES)
        shared = [name for name in os.environ if name.isidentifier() and not name.startswith(own)]
        if mpi.is_open_mpi:
            command += ["--host", hosts, "--map-by", "node", "--bind-to", "none"]
            # It puts its own folder first on the PATH, and /usr/bin may hold another qsub.
            command += ["/bin/bash", "-c", 'PATH=$MPICLUSTER_PATH; exec "$@"', "rank"]
            path = {"MPICLUSTER_PATH": os.environ["PATH"]}
            if job.nodes == 1:
                return Launcher(command, path)
            agent = _agent()  # a build with PBS support has no use for it
            settings = {
                "OMPI_MCA_mca_base_env_list": ";".join(dict.fromkeys([*shared, *path])),
                "OMPI_MCA_plm_rsh_agent": agent,
                "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
                "OMPI_MCA_orte_leave_session_attached": "1",
                "PRTE_MCA_plm_ssh_agent": agent,
                "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
            }
            return Launcher(command, settings | path)
        if job.nodes == 1:
            return Launcher([*command, "-launcher", "fork"])
        command += ["-hosts", hosts, "-ppn", "1", "-launcher", "rsh", "-launcher-exec", _agent()]
        if any(name in os.environ for name in _GPU_VARIABLES):
            command += ["-genvlist", ",".join(shared)]
        return Launcher(command)

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        given = None if job.whole_nodes else _number(os.environ.get("NCPUS", ""))
        return job.cpus or given, job.memory


SYSTEM = PBS()
