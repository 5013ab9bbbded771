"""What `srun` starts on a node. It describes the node or, given an attempt's folder, becomes the supervisor."""

import contextlib
import dataclasses
import json
import os
import select
import socket
import sys
from pathlib import Path

from sweeper.launchers import devices, local, supervisor
from sweeper.launchers.devices import Gpu, GpusUnknown, Node, Slot
from sweeper.protocol.folders import AttemptFolder, write_atomically


def describe(name: str) -> Node:
    """Only the GPUs that Slurm gave: where it sets no list, the job has none, whatever nvidia-smi can see."""
    given = [id for id in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if id not in ("", "NoDevFiles")]
    gpus = [Gpu(id, f"{name}-{id}") for id in given]
    with contextlib.suppress(GpusUnknown):
        gpus = (devices.visible_gpus() or gpus) if given else []
    # Slurm's name for a node need not resolve. The host's name serves where Slurm keeps the address to itself.
    return Node(name, socket.gethostname(), tuple(gpus), len(gpus), devices.cores(), devices.has_bf16([]))


def become_supervisor(name: str, folder: AttemptFolder) -> None:
    orders = json.loads(folder.orders.read_text(encoding="utf-8"))
    nodes = tuple(
        Node(**node | {"gpus": tuple(Gpu(**gpu) for gpu in node["gpus"])}) for node in orders["slot"]["nodes"]
    )
    rank = [node.name for node in nodes].index(name)
    own = Slot(name, nodes[rank].ranks, nodes[rank].gpus, orders["slot"]["threads"])
    while (locks := devices.lock(own)) is None:
        _wait()
    for descriptor in locks:
        os.set_inheritable(descriptor, True)
    write_atomically(folder.arrival(rank), str(local.free_port()))
    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    if len(nodes) > 1:
        while not folder.arrival(0).exists():
            _wait()
        rendezvous = [f"--nnodes={len(nodes)}", f"--node-rank={rank}", f"--master-addr={nodes[0].address}"]
        rendezvous.append(f"--master-port={folder.arrival(0).read_text()}")
    job = local.Job(folder, orders["command"], variables=orders["variables"])
    # By default torchrun would end its ranks at the SIGTERM that warns of pre-emption.
    command = local.supervised(job, local.torchrun(own.size, *rendezvous, "--signals-to-handle=SIGQUIT"))
    variables = local.environment(job, dataclasses.replace(own, nodes=nodes))
    os.execve(command[0], command, variables | {supervisor.NOTICE_VARIABLE: str(folder.notice)})


def _wait() -> None:
    if select.select([sys.stdin], [], [], 0.05)[0]:  # the driver has let go
        sys.exit()


if __name__ == "__main__":
    if sys.argv[1:]:
        become_supervisor(os.environ["SLURMD_NODENAME"], AttemptFolder(Path(sys.argv[1])))
    else:
        print(json.dumps(dataclasses.asdict(describe(os.environ["SLURMD_NODENAME"]))))
