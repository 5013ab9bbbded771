"""A real Slurm on loopback: slurmctld, munge, and two slurmd with two pretend GPUs each."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.commands import wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=17000
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
GresTypes=gpu,scratch
ReturnToService=2
PrivateData=nodes
KillWait=15
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] Gres=gpu:2,scratch:9 CPUs=64
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def ask(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False).stdout.strip()


def stand_in(monkeypatch, program, body):
    """Puts a shell script on the PATH. In it, $real is the program that it hides."""
    path = Path("stand-ins", program).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\nreal={shutil.which(program)}\n{body}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")


def state(job):
    return ask("squeue", "-h", "-t", "all", "-o", "%T", "-j", job)


def restart_now(job):
    """A requeued job would wait two minutes."""
    wait_for(lambda: state(job) == "PENDING")
    time.sleep(3)  # credentials from the second in which the last run was revoked count as revoked too
    ask("scontrol", "update", "job", job, "StartTime=now", "TimeLimit=30")


class Cluster:
    def __enter__(self):
        # srun listens on every address that there is.
        up = [name for name, facts in psutil.net_if_stats().items() if facts.isup]
        assert up == ["lo"] and os.geteuid() == 0, "use make test-slurm, as root: it gives Slurm a network of its own"
        self.folder = folder = Path(tempfile.mkdtemp(prefix="sweeper-slurm-"))
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        gres = f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\nName=scratch Count=9 Flags=CountOnly\n"
        (folder / "gres.conf").write_text(gres)
        folder.chmod(0o755)  # root is exempt from PrivateData, so one test asks as nobody
        for index, device in enumerate(("/dev/null", "/dev/zero")):
            (folder / f"gpu{index}").symlink_to(device)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), SWEEPER_LOCK_DIR=str(folder))
        self.daemons = {}
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.start("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        self.start("control", "slurmctld", "-D", "-i")
        self.reset()
        return self

    def start(self, name, program, *arguments):
        command = [shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"), *arguments]
        self.daemons[name] = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def reset(self):
        ask("scancel", "--user=root")
        for node in ("n1", "n2"):
            if node not in self.daemons:
                self.start(node, "slurmd", "-D", "-N", node)
                ask("scontrol", "update", f"NodeName={node}", "State=RESUME")
        wait_for(lambda: ask("sinfo", "-h", "-N", "-o", "%t").split() == ["idle", "idle"])

    def processes_on(self, node=None):
        """The tasks of this cluster's jobs, and the slurmstepd above them."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                ours = variables.get("SLURM_CONF") == str(self.folder / "slurm.conf") and "SLURMD_NODENAME" in variables
                if ours and node in (None, variables["SLURMD_NODENAME"]):
                    found |= {process, *(above for above in process.parents()[:1] if above.name() == "slurmstepd")}
        return found

    def kill_node(self, node):
        daemon = self.daemons.pop(node)
        for process in (daemon, *self.processes_on(node)):
            with contextlib.suppress(psutil.Error):
                process.kill()
        daemon.wait()

    def __exit__(self, *_):
        try:
            self.reset()
        finally:
            for node in {"n1", "n2"} & set(self.daemons):
                self.kill_node(node)
            for daemon in self.daemons.values():
                daemon.kill()
                daemon.wait()
            shutil.rmtree(self.folder)
