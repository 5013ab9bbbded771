"""Reads what Slurm has given this job, and starts steps on parts of it."""

import dataclasses
import functools
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sweeper.errors import InputError, RunError, redact
from sweeper.launchers.devices import Gpu, Node

ON_NODE = (sys.executable, "-P", "-m", "sweeper.launchers.slurm.node")
# What the job or an enclosing step set for its own tasks would be taken for a request by our srun.
_OF_OTHER_TASKS = re.compile(
    r"SLURM_(CPU_BIND.*|STEP.*|PROCID|LOCALID|NTASKS.*|NPROCS"
    r"|GPUS|GPUS_PER_.*|GPU_BIND|CPUS_PER_GPU|GRES|TRES_BIND|TRES_PER_TASK)"
)
_OLDEST = (22, 5)  # before it, `srun --overlap` shares CPUs, but neither GPUs nor memory


def command(*arguments: str, variables: dict[str, str] | None = None) -> str:
    """Runs one of Slurm's programs, and returns its output."""
    try:
        done = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, env=variables, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Cannot run {arguments[0]}: {getattr(error, 'strerror', 'it does not answer')}.") from None
    if done.returncode:
        raise RunError(redact(f"{arguments[0]} failed: {done.stderr.strip()}"))
    return done.stdout


def require_version(program: str) -> None:
    """Raises if the program says that it is of too old a Slurm."""
    try:
        output = command(program, "--version")
    except RunError:  # a site's wrapper need not know the option
        return
    match = re.search(r"^slurm\S* (?P<version>(?P<year>\d+)\.(?P<month>\d+)\S*)", output, re.MULTILINE)
    if match and (int(match["year"]), int(match["month"])) < _OLDEST:
        raise InputError(
            f"This is Slurm {match['version']}, and sweeper needs 22.05 or later: "
            "older job steps cannot share a node's GPUs.\n"
            "  Use a newer Slurm, or run on one node without steps: in your own batch script, "
            "env -u SLURM_JOB_ID sweeper run SPEC"
        )


def gpus_in(gres: str) -> list[int]:
    """Returns the count of each type of GPU in a list such as `gpu:a100:2,scratch:5`."""
    counts = []
    for entry in gres.split(","):
        parts = entry.split(":")
        if parts[0] == "gpu":
            counts.append(int(parts[-1]) if parts[-1].isdigit() else 1)
    return counts


@dataclasses.dataclass(frozen=True)
class Allocation:
    gpus: dict[str, int]  # what the job holds on each node
    requested_gres: list[str]  # what the job asked for on each node, as entries of --gres
    gpus_per_node: int  # what a step over several nodes can have on each

    @property
    def is_even(self) -> bool:
        return set(self.gpus.values()) == {self.gpus_per_node}

    def step_options(self, names: Sequence[str]) -> list[str]:
        """Returns the options of srun that give a step the GPUs that the job holds on these nodes.

        A step inherits what the job asked for. That is not what it holds after --exclusive or --gpus-per-task.
        """
        if set(self.gpus.values()) == {_gpu_count(self.requested_gres)}:
            return []
        other_gres = [entry for entry in self.requested_gres if not gpus_in(entry)]
        if not all(self.gpus[name] for name in names):
            return [f"--gres={','.join(other_gres) or 'none'}"]
        # Slurm refuses a --gres above the job's smallest node, and spreads --gpus over several nodes as it likes.
        if len(names) == 1 and not self.is_even:
            options = [f"--gpus={self.gpus[names[0]]}"]
            if other_gres:
                options.append(f"--gres={','.join(other_gres)}")
            return options
        gres = [f"gpu:{self.gpus_per_node}", *other_gres]
        return [f"--gres={','.join(gres)}"]


def _gpu_count(gres: list[str]) -> int:
    return sum(gpus_in(",".join(gres)))


def current() -> Allocation:
    """Returns the allocation of the job that this process is in."""
    return _read_allocation(os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NODELIST"])


@functools.cache
def _read_allocation(job: str, nodelist: str) -> Allocation:
    record = _job_record(job)
    counts_by_node = _held_gpus(record)
    gpus = {name: sum(counts_by_node.get(name, [])) for name in _hostnames(nodelist)}
    requested_gres = []
    if counts_by_node:
        requested_gres = _requested_gres(record)
    if set(gpus.values()) == {_gpu_count(requested_gres)}:
        gpus_per_node = _gpu_count(requested_gres)
    else:
        all_counts = itertools.chain.from_iterable(counts_by_node.values())
        gpus_per_node = min((count for count in all_counts if count), default=0)
    return Allocation(gpus, requested_gres, gpus_per_node)


def _job_record(job: str) -> str:
    """Returns what scontrol shows of the job, which may be nothing."""
    shown = command("scontrol", "--details", "show", "job", job)
    # One task of an array has the array's own id, and scontrol then shows them all.
    for record in re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE):
        if record.startswith(f"JobId={job} "):
            return record
    return ""


def _held_gpus(record: str) -> dict[str, list[int]]:
    """Returns, for each node in a job's record, the count of each type of GPU that the job holds there."""
    counts_by_node = {}
    for nodelist, gres in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record, re.MULTILINE):
        without_indices = re.sub(r"\(.*?\)", "", gres)
        for name in _hostnames(nodelist):
            counts_by_node[name] = gpus_in(without_indices)
    return counts_by_node


def _requested_gres(record: str) -> list[str]:
    match = re.search(r"^ +TresPerNode=(\S+)", record, re.MULTILINE)
    if match is None:
        return []
    gres = re.sub(r"\bgres[:/]", "", match[1]).replace("=", ":")
    return [entry for entry in gres.split(",") if entry]


def _hostnames(nodelist: str) -> list[str]:
    return command("scontrol", "show", "hostnames", nodelist).split()


def srun(names: Sequence[str]) -> list[str]:
    """Returns the start of a command line that runs one task on each of these nodes."""
    # Each step sees all that the job has on its nodes, and the driver alone decides which GPUs a trial takes.
    sharing = ["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    where = [f"--nodelist={','.join(names)}", f"--nodes={len(names)}", f"--ntasks={len(names)}", "--ntasks-per-node=1"]
    return ["srun", *sharing, *where, *current().step_options(names)]


def step_variables() -> dict[str, str]:
    """Returns the environment in which to run srun."""
    return {name: value for name, value in os.environ.items() if not _OF_OTHER_TASKS.fullmatch(name)}


def survey(allocation: Allocation) -> list[Node]:
    """Has each node describe itself: all in one step if they are alike, and otherwise each in its own."""
    names = list(allocation.gpus)
    steps = [[name] for name in names]
    if allocation.is_even:
        steps = [names]
    described = {}
    with ThreadPoolExecutor(8) as threads:
        for nodes in threads.map(_describe, steps):
            described.update({node.name: node for node in nodes})
    for name, address in _addresses(names).items():
        if name in described:
            described[name] = dataclasses.replace(described[name], address=address)
    return [described[name] for name in names]


def _describe(names: list[str]) -> list[Node]:
    output = command(*srun(names), *ON_NODE, variables=step_variables())
    return [node_from_json(json.loads(line)) for line in output.splitlines() if line.startswith("{")]


def _addresses(names: Sequence[str]) -> dict[str, str]:
    try:
        shown = command("scontrol", "--oneliner", "show", "node", ",".join(names))
    except RunError:  # PrivateData=nodes keeps them from users
        return {}
    return dict(re.findall(r"^NodeName=(\S+) .*\bNodeAddr=(\S+)", shown, re.MULTILINE))


def node_from_json(fields: dict[str, Any]) -> Node:
    """Returns the node that `dataclasses.asdict` gave these fields for."""
    gpus = tuple(Gpu(**gpu) for gpu in fields["gpus"])
    return dataclasses.replace(Node(**fields), gpus=gpus)
