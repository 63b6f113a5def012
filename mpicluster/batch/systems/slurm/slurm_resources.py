"""A Slurm site's partitions and QOS, and what they allow a job. What Slurm does not tell is no
limit: then sbatch, and the reason of the waiting job, have the last word."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ....base.units import MIB, clock_seconds, parse_memory
from ....errors import Unanswered
from ... import runner
from .slurm_replies import query

Row = Mapping[str, str]
#: The accounting database can be down while jobs are taken.
_ACCOUNTING_TIMEOUT = 5.0
_JOB_COUNTS = ("MaxJobs", "MaxSubmitJobs", "GrpJobs", "GrpSubmitJobs")
_COLUMNS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", *_JOB_COUNTS)
_QOS_COLUMNS = ("Name", "Flags", "MaxTRESPerUser", "MaxJobsPerAccount", "MinTRES", *_COLUMNS)
_USER_COLUMNS = ("DefaultAccount", "Cluster", "Account", "Partition", "DefaultQOS", *_COLUMNS)
#: Our names for the resources in each column, as `check_limits` takes them.
_TRES = {
    "MaxTRES": {
        "node": "nodes",
        "cpu": "total_cpus",
        "mem": "total_memory",
        "gres/gpu": "total_gpus",
    },
    "MaxTRESPerNode": {"cpu": "cpus", "mem": "memory", "gres/gpu": "gpus"},
    "MinTRES": {"node": "MinNodes"},
    "MaxTRESPerUser": {"node": "MaxNodesPerUser"},
}
#: Limits on all of a user's jobs together.
JOB_COUNTS, NODES_AT_ONCE = (*_JOB_COUNTS, "MaxJobsPerAccount"), "MaxNodesPerUser"
SUBMIT_COUNTS, FEWEST_NODES = ("MaxSubmitJobs", "GrpSubmitJobs"), "MinNodes"


class Limit(NamedTuple):
    most: int
    #: What sets it: a "queue", a "QOS" or an "account"; and that one's name.
    kind: str
    owner: str

    @property
    def source(self) -> str:
        return f"{self.kind} {self.owner}"


def _limits(row: Row, kind: str, owner: str) -> dict[str, Limit]:
    """Return the limits in a row of accounting, by our names for them."""
    found = {}
    seconds = clock_seconds(row.get("MaxWall", ""))
    if seconds:
        found["walltime"] = seconds
    for column in JOB_COUNTS:
        if row.get(column, "").isdigit():
            found[column] = int(row[column])
    for column, names in _TRES.items():
        for name, amount, unit in re.findall(r"([\w/:]+)=([0-9.]+)([KMGTP]?)", row.get(column, "")):
            if name not in names:
                continue
            if name == "mem" and float(amount) > 0:
                found[names[name]] = parse_memory(amount + (unit or "M"))
            elif not unit:
                found[names[name]] = int(amount)
    return {key: Limit(most, kind, owner) for key, most in found.items()}


def _partition_limits(partition: Row, qos_flags: str) -> dict[str, Limit]:
    """Return the partition's own limits, less those that the flags of the job's QOS lift."""
    found = {"memory": number(partition, "MaxMemPerNode", unit=MIB)}
    if "PartitionTimeLimit" not in qos_flags:
        found["walltime"] = clock_seconds(partition.get("MaxTime", ""))
    if "PartitionMinNodes" not in qos_flags:
        found[FEWEST_NODES] = number(partition, "MinNodes")
    if "PartitionMaxNodes" in qos_flags:
        found["nodes"] = number(partition, "TotalNodes")
    else:
        found["nodes"] = number(partition, "TotalNodes", "MaxNodes")
    name = partition.get("PartitionName", "")
    return {key: Limit(most, "queue", name) for key, most in found.items() if most}


def number(row: Row, *keys: str, unit: int = 1) -> int | None:
    """Return the least of these columns, or None if that is zero or none has a number."""
    found = [int(row[key]) for key in keys if row.get(key, "").isdigit()]
    return unit * min(found, default=0) or None


def _output(*command: str, timeout: float = runner.QUERY_TIMEOUT) -> str:
    with suppress(Unanswered):
        return query(*command, timeout=timeout).checked()
    return ""


class Site:
    @cached_property
    def partitions(self) -> dict[str, Row]:
        out = _output("scontrol", "--all", "--oneliner", "show", "partition")
        rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in out.splitlines()]
        return {row["PartitionName"]: row for row in rows if "PartitionName" in row}

    @cached_property
    def _settings(self) -> Row:
        return dict(re.findall(r"^(\w+) *= (.*)", _output("scontrol", "show", "config"), re.M))

    @property
    def has_filter(self) -> bool:
        """Whether a submit filter may choose another partition or QOS than the defaults."""
        return self._settings.get("JobSubmitPlugins", "(null)") != "(null)"

    @property
    def has_accounting(self) -> bool:
        return not self._settings.get("AccountingStorageType", "none").endswith(("none", "(null)"))

    def _accounting(self, columns: tuple[str, ...], *subject: str) -> list[Row]:
        if not self.has_accounting:
            return []
        command = "sacctmgr", "-nP", "show", *subject, "format=" + ",".join(columns)
        rows = [
            line.split("|") for line in _output(*command, timeout=_ACCOUNTING_TIMEOUT).split("\n")
        ]
        return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]

    @cached_property
    def qos(self) -> dict[str, Row]:
        return {row["Name"]: row for row in self._accounting(_QOS_COLUMNS, "qos")}

    def _association(self, account: str | None, partition: str) -> Row:
        rows = [
            row
            for row in self._accounting(_USER_COLUMNS, "user", runner.user(), "withassoc")
            if row["Cluster"] == self._settings.get("ClusterName")
            and row["Account"] == (account or row["DefaultAccount"]).lower()
            and row["Partition"] in ("", partition)
        ]
        return max(rows, key=lambda row: row["Partition"], default={})

    def largest_node(self, partition: str) -> dict[str, int | None]:
        out = _output("sinfo", "--all", "--exact", "--noheader", "--format=%R %c %m")
        sizes = re.findall(rf"^{re.escape(partition)} ([0-9]+) ([0-9]+)$", out, re.M)
        return {
            "memory": max((int(size) * MIB for _, size in sizes), default=None),
            "cpus": max((int(cpus) for cpus, _ in sizes), default=None),
        }

    def usable_nodes(self, partition: str) -> int:
        where = [f"--partition={partition}"] if partition else []
        out = _output("sinfo", "--noheader", *where, "--format=%F")
        return sum(int(a) + int(b) for a, b in re.findall(r"^([0-9]+)/([0-9]+)/", out, re.M))

    def limits(
        self, partition: Row, qos: str | None, account: str | None, *, guessing: bool
    ) -> list[tuple[str, Limit]]:
        """Return those of the partition and of accounting.

        Under a filter the default QOS is only a guess, which is made if `guessing`.
        """
        flags = ""
        accounted: dict[str, Limit] = {}
        if "limits" in self._settings.get("AccountingStorageEnforce", ""):
            association = self._association(account, partition.get("PartitionName", ""))
            if not qos and (guessing or not self.has_filter):
                qos = association.get("DefaultQOS") or "normal"
            flags = self.qos.get(qos or "", {}).get("Flags", "")
            if qos:  # else the filter's choice would outrank the account
                accounted |= _limits(association, "account", association.get("Account", ""))
            names = [qos or "", partition.get("QoS", "")]  # the later outranks the earlier
            if "OverPartQOS" in flags:
                names.reverse()
            for name in names:
                accounted |= _limits(self.qos.get(name, {}), "QOS", name)
        elif qos:  # one that is not known may lift all of the partition's
            lifts_all = "PartitionTimeLimit,PartitionMaxNodes,PartitionMinNodes"
            flags = self.qos.get(qos, {}).get("Flags", lifts_all)
        return [*_partition_limits(partition, flags).items(), *accounted.items()]
