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
SCRIPT_GRACE_SECONDS = 5

# What a launcher around the driver may have set would be mistaken for the worker's own.
_NOT_INHERITED = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|SWEEPER_STORAGE")


def is_active() -> bool:
    return True


def find_slots(resources: Resources, may_span: bool = False, gpus: Sequence[Gpu] = ()) -> tuple[list[Slot], list[str]]:
    """`gpus` stand in for the visible ones."""
    host = Node("", "", tuple(gpus or (() if resources.wants_cpu else visible_gpus())), 0, cores(), False)
    pool = placement.choose([host], resources, f"no NVIDIA GPU is visible here.\n  {QUICKSTART_HINT}")
    return placement.into_slots(pool, placement.trial_size(pool, resources))


@dataclass(frozen=True)
class Job:
    """Without a `command`, the built-in trainer."""

    folder: AttemptFolder
    command: list[str] | None = None
    cwd: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    sharded: bool = False


class Worker:
    """One process group. Its first attempt's folder, in each process's environment, marks what belongs to it."""

    def __init__(self, job: Job, slot: Slot, locks: list[int]) -> None:
        self.folder = job.folder
        self.log, self.swept = job.folder.trial.log() if job.command else job.folder.launcher_log, False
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
        if slot.size == 1 and not (job.command or job.sharded):  # torchrun takes seconds, and nobody is to meet
            alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
            return supervised(job, [sys.executable, "-m", "sweeper.training"]), environment(job, slot) | alone
        # --standalone takes a free port from the system, so trials side by side never collide.
        return supervised(job, torchrun(slot.size, "--standalone", "--local-addr=127.0.0.1")), environment(job, slot)

    def arrived(self) -> bool:
        """Whether it reached all of its devices. If not, its trial is not to blame."""
        return True

    def stop(self) -> None:
        assert self.process.stdin is not None
        if not self.process.stdin.closed:
            self.process.stdin.close()
            self.process.send_signal(signal.SIGCONT)  # a supervisor that was stopped would never notice

    def is_gone(self) -> bool:
        """True only when no process of it is left, so that its devices are free."""
        if self.process.poll() is None:
            return False
        self.stop()
        if self.process.returncode != 0 and not self.swept:  # the supervisor was killed before it could clear up
            self.swept = not kill_marked(str(self.folder.path))
            return self.swept
        return True


def supervised(job: Job, built_in: list[str]) -> list[str]:
    grace = SCRIPT_GRACE_SECONDS if job.command else 0
    return [
        sys.executable,
        "-P",
        supervisor.__file__,
        str(job.folder.exit_status),
        str(grace),
        *(job.command or built_in),
    ]


def torchrun(ranks: int, *rendezvous: str) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", *rendezvous]
    limits = [f"--nproc-per-node={ranks}", "--max-restarts=0", "--monitor-interval=0.3"]
    return [*launcher, *limits, "--module", "sweeper.training"]


def environment(job: Job, slot: Slot) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    defaults = {"OMP_NUM_THREADS": str(slot.threads), "PYTHONUNBUFFERED": "1"}
    if "CUDA_VISIBLE_DEVICES" not in variables:
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # number them as nvidia-smi does
    if job.command:
        defaults |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    else:
        variables = {name: value for name, value in variables.items() if not name.startswith(("ACCELERATE_", "FSDP_"))}
        defaults |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
        if not slot.gpus:
            defaults["DS_ACCELERATOR"] = "cpu"
            defaults["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # large pages, where the kernel offers them
        if not slot.gpus and (len(slot.nodes) < 2 or slot.nodes[0].address.startswith("127.")):
            defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # `python` should be the one that has sweeper, even if its environment was never activated.
    tools, path = str(Path(sys.executable).parent), variables.get("PATH", os.defpath)
    variables["PATH"] = path if tools in path.split(os.pathsep) else tools + os.pathsep + path
    own = {ATTEMPT_VARIABLE: str(job.folder.path), "CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in slot.gpus)}
    return defaults | variables | dict(job.variables) | own


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def kill_marked(marker: str) -> bool:
    """Kills what is left of one of this study's workers. True if anything was."""
    found = False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(ATTEMPT_VARIABLE) == marker and process.pid != os.getpid():
                process.kill()
                found = True
    return found


def kernel_kills() -> int:
    """How many processes the kernel has killed for memory: in our cgroup if it says, else on the host."""
    files = ["/proc/vmstat"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "memory":
                files.insert(0, f"/sys/fs/cgroup/memory{group}/memory.oom_control")
            elif not controllers:
                files.insert(0, f"/sys/fs/cgroup{group}/memory.events")
    for name in files:
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", Path(name).read_text(), re.MULTILINE):
                return int(count[1])
    return 0
