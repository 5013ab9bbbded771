"""What Slurm has given this job, and how to start a step on a part of it."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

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
    try:
        found = re.search(r"^slurm\S* ((\d+)\.(\d+)\S*)", command(program, "--version"), re.MULTILINE)
    except RunError:  # a site's wrapper need not know the option
        return
    if found and (int(found[2]), int(found[3])) < _OLDEST:
        raise InputError(
            f"This is Slurm {found[1]}, and sweeper needs 22.05 or later: older job steps cannot share a node's GPUs.\n"
            "  Use a newer Slurm, or run on one node without steps: in your own batch script, "
            "env -u SLURM_JOB_ID sweeper run SPEC"
        )


def gpus_in(gres: str) -> list[int]:
    """The count of each type of GPU in a list such as `gpu:a100:2,scratch:5`."""
    entries = (entry.split(":") for entry in gres.split(","))
    return [int(parts[-1]) if parts[-1].isdigit() else 1 for parts in entries if parts[0] == "gpu"]


@dataclasses.dataclass(frozen=True)
class Allocation:
    gpus: dict[str, int]  # what the job holds on each node
    asked: str  # the job's request for each node, as --gres takes it
    shared: int  # the GPUs that a step over several nodes can have on each

    @property
    def is_even(self) -> bool:
        return set(self.gpus.values()) == {self.shared}

    def request(self, names: Sequence[str]) -> list[str]:
        """A step inherits what the job asked for. That is not what it holds after --exclusive or --gpus-per-task."""
        if set(self.gpus.values()) == {sum(gpus_in(self.asked))}:
            return []
        others = [entry for entry in self.asked.split(",") if entry and not gpus_in(entry)]
        if not all(self.gpus[name] for name in names):
            return [f"--gres={','.join(others) or 'none'}"]
        # Slurm refuses a --gres above the job's smallest node, and spreads --gpus over several nodes as it likes.
        if len(names) == 1 and not self.is_even:
            return [f"--gpus={self.gpus[names[0]]}", *([f"--gres={','.join(others)}"] if others else [])]
        return [f"--gres={','.join([f'gpu:{self.shared}', *others])}"]


def _hostnames(nodelist: str) -> list[str]:
    return command("scontrol", "show", "hostnames", nodelist).split()


@functools.cache
def _read_allocation(job: str, nodelist: str) -> Allocation:
    # One task of an array has the array's own id, and scontrol then shows them all.
    records = re.split(r"^(?=JobId=)", command("scontrol", "--details", "show", "job", job), flags=re.MULTILINE)
    record = next((record for record in records if record.startswith(f"JobId={job} ")), "")
    held: dict[str, list[int]] = {}
    for nodes, gres in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record, re.MULTILINE):
        held |= dict.fromkeys(_hostnames(nodes), gpus_in(re.sub(r"\(.*?\)", "", gres)))
    gpus = {name: sum(held.get(name, [])) for name in _hostnames(nodelist)}
    per_node = re.search(r"^ +TresPerNode=(\S+)", record, re.MULTILINE)
    asked = re.sub(r"\bgres[:/]", "", per_node[1]).replace("=", ":") if per_node and held else ""
    shared = min((count for counts in held.values() for count in counts if count), default=0)
    if set(gpus.values()) == {sum(gpus_in(asked))}:
        shared = sum(gpus_in(asked))
    return Allocation(gpus, asked, shared)


def current() -> Allocation:
    return _read_allocation(os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NODELIST"])


def srun(names: Sequence[str]) -> list[str]:
    # Each step sees all that the job has on its nodes, and the driver alone decides which GPUs a trial takes.
    where = [f"--nodelist={','.join(names)}", f"--nodes={len(names)}", f"--ntasks={len(names)}", "--ntasks-per-node=1"]
    return ["srun", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", *where, *current().request(names)]


def step_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OF_OTHER_TASKS.fullmatch(name)}


def _addresses(names: Sequence[str]) -> dict[str, str]:
    with contextlib.suppress(RunError):  # PrivateData=nodes keeps them from users
        shown = command("scontrol", "--oneliner", "show", "node", ",".join(names))
        return dict(re.findall(r"^NodeName=(\S+) .*\bNodeAddr=(\S+)", shown, re.MULTILINE))
    return {}


def survey(allocation: Allocation) -> list[Node]:
    names = list(allocation.gpus)
    groups = [names] if allocation.is_even else [[name] for name in names]
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda group: command(*srun(group), *ON_NODE, variables=step_variables()), groups)
        lines = "\n".join(answers).splitlines()
    found = {facts["name"]: facts for facts in (json.loads(line) for line in lines if line.startswith("{"))}
    addresses = _addresses(names)
    for name, facts in found.items():
        facts.update(address=addresses.get(name, facts["address"]), gpus=tuple(Gpu(**gpu) for gpu in facts["gpus"]))
    return [Node(**found[name]) for name in names]
