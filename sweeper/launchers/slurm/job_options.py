"""Chooses the options of sbatch that size a job, so that none of them clashes with the user's `sbatch_args`."""

import re

from sweeper.launchers.slurm.allocation import gpus_in
from sweeper.spec.settings import Slurm

_CORES_PER_GPU = 4
_LONG_NAMES = {"-G": "--gpus", "-N": "--nodes", "-a": "--array", "-c": "--cpus-per-task", "-n": "--ntasks"}
_ABBREVIABLE = (
    "--array", "--cpus-per-gpu", "--cpus-per-task", "--exclusive", "--gpus-per-node", "--gpus-per-socket",
    "--gpus-per-task", "--ntasks-per-gpu", "--ntasks-per-node", "--tres-per-task",
)  # fmt: skip
_GPU_RESOURCE = re.compile(r"(^|,)(gres[:/])?(gpu|shard|mps|none)\b")


def _users_options(slurm: Slurm) -> dict[str, str]:
    """Returns the options in `sbatch_args` by their long names, each with its last value."""
    options = {}
    for option in slurm.sbatch_args:
        name, value = re.findall(r"(--[^= ]*|-.)[= ]*(.*)", option)[0]
        completions = [known for known in _ABBREVIABLE if known.startswith(name)]
        if len(completions) == 1:
            name = completions[0]
        options[_LONG_NAMES.get(name, name)] = value.strip("\"' ")
    return options


def users_gpu_options(slurm: Slurm) -> dict[str, str]:
    """Returns the options in `sbatch_args` that say how many GPUs the job gets."""
    options = {}
    for name, value in _users_options(slurm).items():
        lists_gpus = name in ("--gres", "--tres-per-task") and _GPU_RESOURCE.search(value)
        if name.startswith("--gpus") or lists_gpus:
            options[name] = value
    return options


def total_gpus(slurm: Slurm) -> int | None:
    """Returns how many GPUs the job asks for on all of its nodes, or None where only Slurm can tell."""
    users = _users_options(slurm)
    gpu_options = users_gpu_options(slurm)
    if "--exclusive" in users or "--nodes" in users or len(gpu_options) > 1:
        return None
    if not gpu_options:
        return slurm.nodes * slurm.gpus_per_node
    [(name, value)] = gpu_options.items()
    if name == "--gres":
        return slurm.nodes * sum(gpus_in(value))
    as_gres = ",".join(f"gpu:{entry}" for entry in value.split(","))
    if name == "--gpus-per-node":
        return slurm.nodes * sum(gpus_in(as_gres))
    if name == "--gpus":
        return sum(gpus_in(as_gres))
    return None


def before_users(slurm: Slurm) -> list[str]:
    """Returns the options for the job's nodes, tasks, time, GPUs and cores.

    A later option replaces only one of the same name, so any that would clash with the user's is left out.
    """
    users = _users_options(slurm)
    options = [f"--nodes={slurm.nodes}"]
    if "--ntasks" not in users and "--ntasks-per-gpu" not in users:
        options.append("--ntasks-per-node=1")
    options.append(f"--time={slurm.time}")
    if not slurm.gpus_per_node:
        return options
    if not users_gpu_options(slurm):
        options.append(f"--gres=gpu:{slurm.gpus_per_node}")
    if not _names_cores(users):
        options.append(_cores_option(slurm))
    return options


def _names_cores(options: dict[str, str]) -> bool:
    if "--cpus-per-task" in options or "--cpus-per-gpu" in options:
        return True
    return re.search(r"\bcpu\b", options.get("--tres-per-task", "")) is not None


def _cores_option(slurm: Slurm) -> str:
    gpu_options = users_gpu_options(slurm)
    if gpu_options.keys() - {"--gres"} or "--ntasks-per-gpu" in _users_options(slurm):
        return f"--cpus-per-gpu={_CORES_PER_GPU}"
    gpus = sum(gpus_in(gpu_options.get("--gres", ""))) or slurm.gpus_per_node
    return f"--cpus-per-task={_CORES_PER_GPU * gpus}"


def after_users(slurm: Slurm, takes_turns: bool) -> list[str]:
    """Returns the options that follow the user's, and replace them. `takes_turns` allows one job at a time."""
    users = _users_options(slurm)
    options = []
    if "--gres" in users and slurm.gpus_per_node and not users_gpu_options(slurm):  # only the last --gres counts
        options.append(f"--gres=gpu:{slurm.gpus_per_node},{users['--gres']}")
    if "--array" in users and takes_turns:  # singleton does not make the tasks of one array take turns
        indices = users["--array"].partition("%")[0]
        options.append(f"--array={indices}%1")
    return options
