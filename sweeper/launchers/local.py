"""The launcher for this host. It starts a worker, and makes sure that nothing of it is left."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from sweeper.errors import QUICKSTART_HINT
from sweeper.launchers import placement, supervisor
from sweeper.launchers.devices import Gpu, Node, Slot, cores, visible_gpus
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import ATTEMPT_VARIABLE
from sweeper.spec.settings import Resources

NAME = "This host"
SCRIPT_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL
# torchrun's options for ranks on one node. It takes a free port from the system, so trials side by side never collide.
ON_ONE_NODE = ("--standalone", "--local-addr=127.0.0.1")

# What a launcher around the driver may have set would be mistaken for the worker's own.
_NOT_INHERITED = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|SWEEPER_STORAGE")


def is_active() -> bool:
    return True


def find_slots(resources: Resources, may_span: bool = False, gpus: Sequence[Gpu] = ()) -> tuple[list[Slot], list[str]]:
    """Returns this host's slots, and any warnings. `gpus` stand in for the visible ones."""
    if not gpus and not resources.wants_cpu:
        gpus = visible_gpus()
    host = Node(name="localhost", address="127.0.0.1", gpus=tuple(gpus), ranks=0, cores=cores(), bf16=False)
    pool = placement.choose([host], resources, why_no_gpu=f"no NVIDIA GPU is visible here.\n  {QUICKSTART_HINT}")
    return placement.into_slots(pool, resources, in_cluster=False)


@dataclass(frozen=True)
class Job:
    """What a worker runs: the user's `command`, or without one the built-in trainer."""

    folder: AttemptFolder
    command: list[str] | None = None
    cwd: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    sharded: bool = False


class Worker:
    """One process group. Its first attempt's folder, in each process's environment, marks what belongs to it."""

    def __init__(self, job: Job, slot: Slot, locks: list[int]) -> None:
        self.folder = job.folder
        self.log = job.folder.trial.log() if job.command else job.folder.launcher_log
        self._has_no_orphans = False
        command, variables = self.prepare(job, slot)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=job.cwd or job.folder.path,
                env=variables,
                pass_fds=locks,
                start_new_session=True,  # Ctrl-C goes to the driver alone, which lets trials checkpoint
            )

    def prepare(self, job: Job, slot: Slot) -> tuple[list[str], dict[str, str]]:
        """Returns the command that starts the job, and its environment."""
        variables = environment(job, slot)
        if slot.size == 1 and not job.command and not job.sharded:  # torchrun takes seconds, and nobody is to meet
            trainer = [sys.executable, "-m", "sweeper.training"]
            variables |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        else:
            trainer = torchrun(slot.size, *ON_ONE_NODE)
        return supervised(job, trainer), variables

    def arrived(self) -> bool:
        """Returns whether the worker reached all of its devices. If not, its trial is not to blame."""
        return True

    def resident_bytes(self) -> int:
        """Returns how much of this host's memory the worker's processes hold."""
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                total += process.memory_info().rss
        return total

    def stop(self) -> None:
        """Has the supervisor end the whole process tree, and does not wait for that."""
        assert self.process.stdin is not None
        if not self.process.stdin.closed:
            self.process.stdin.close()
            self.process.send_signal(signal.SIGCONT)  # a supervisor that was stopped would never notice

    def is_gone(self) -> bool:
        """Returns True only when none of the worker's processes is left, so that its devices are free."""
        if self.process.poll() is None:
            return False
        self.stop()
        if self.process.returncode == 0:
            return True
        if not self._has_no_orphans:  # The supervisor was killed before it could clear up.
            self._has_no_orphans = not kill_marked(str(self.folder.path))
        return self._has_no_orphans


def supervised(job: Job, built_in: list[str]) -> list[str]:
    """Returns the command line of a supervisor that runs the job's own command, or else `built_in`."""
    grace = SCRIPT_GRACE_SECONDS if job.command else 0
    command = job.command or built_in
    return [sys.executable, "-P", supervisor.__file__, str(job.folder.exit_status), str(grace), *command]


def torchrun(ranks: int, *options: str) -> list[str]:
    """Returns the command line that starts so many ranks of the built-in trainer on one node."""
    launcher = [sys.executable, "-m", "torch.distributed.run", *options]
    limits = [f"--nproc-per-node={ranks}", "--max-restarts=0", "--monitor-interval=0.3"]
    return [*launcher, *limits, "--module", "sweeper.training"]


def environment(job: Job, slot: Slot) -> dict[str, str]:
    """Returns a worker's variables. The user's own replace our defaults, and the job's replace both."""
    defaults = {"OMP_NUM_THREADS": str(slot.threads), "PYTHONUNBUFFERED": "1"}
    if job.command:
        defaults |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    else:
        defaults |= _trainer_defaults(slot)
    fixed = {ATTEMPT_VARIABLE: str(job.folder.path), **device_variables(slot)}
    return defaults | _inherited(job) | dict(job.variables) | fixed


def device_variables(slot: Slot) -> dict[str, str]:
    """Returns the variables that show a process the slot's GPUs, and no others."""
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in slot.gpus)}
    if "CUDA_VISIBLE_DEVICES" not in os.environ and "CUDA_DEVICE_ORDER" not in os.environ:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # number them as nvidia-smi does
    return variables


def _trainer_defaults(slot: Slot) -> dict[str, str]:
    defaults = {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
    defaults["TORCHINDUCTOR_COMPILE_THREADS"] = str(slot.threads)  # or each rank starts a process for every core
    if slot.gpus:
        return defaults
    defaults["DS_ACCELERATOR"] = "cpu"
    defaults["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # large pages, where the kernel offers them
    if len(slot.nodes) < 2 or slot.nodes[0].address.startswith("127."):
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return defaults


def _inherited(job: Job) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    if not job.command:
        variables = {name: value for name, value in variables.items() if not name.startswith(("ACCELERATE_", "FSDP_"))}
    # `python` should be the one that has sweeper, even if its environment was never activated.
    python_folder = str(Path(sys.executable).parent)
    path = variables.get("PATH", os.defpath)
    if python_folder not in path.split(os.pathsep):
        path = python_folder + os.pathsep + path
    variables["PATH"] = path
    return variables


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def kill_marked(marker: str) -> bool:
    """Kills what is left of the worker whose first attempt's folder is `marker`. Returns whether anything was."""
    has_killed = False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(ATTEMPT_VARIABLE) == marker and process.pid != os.getpid():
                has_killed = True  # even if psutil refuses, as it does once when it knew another process by this id
                process.kill()
    return has_killed


def kernel_kills() -> int:
    """Returns how many processes the kernel has killed for memory: in our cgroup if it says, or else on the host."""
    files = ["/proc/vmstat"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "memory":  # cgroup v1
                files.insert(0, f"/sys/fs/cgroup/memory{group}/memory.oom_control")
            elif not controllers:  # cgroup v2
                files.insert(0, f"/sys/fs/cgroup{group}/memory.events")
    for name in files:
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", Path(name).read_text(), re.MULTILINE):
                return int(count[1])
    return 0
