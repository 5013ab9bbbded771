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
from sweeper.launchers.slurm.allocation import node_from_json
from sweeper.protocol.folders import AttemptFolder, write_atomically


def describe(name: str) -> Node:
    """Returns this node, with only the GPUs that Slurm gave.

    Where Slurm sets no list, the job has none, whatever nvidia-smi can see.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = [Gpu(id=entry, uuid=f"{name}-{entry}") for entry in listed if entry not in ("", "NoDevFiles")]
    if gpus:
        with contextlib.suppress(GpusUnknown):
            gpus = devices.visible_gpus() or gpus
    return Node(
        name=name,
        # Slurm's name for a node need not resolve. The host's name serves where Slurm keeps the address to itself.
        address=socket.gethostname(),
        gpus=tuple(gpus),
        ranks=len(gpus),
        cores=devices.cores(),
        bf16=devices.has_bf16([]),
    )


def become_supervisor(name: str, folder: AttemptFolder) -> None:
    """Locks this node's part of the slot, meets the other nodes, and replaces this process with the supervisor."""
    orders = json.loads(folder.orders.read_text(encoding="utf-8"))
    nodes = tuple(node_from_json(fields) for fields in orders["slot"]["nodes"])
    node_rank = [node.name for node in nodes].index(name)
    node = nodes[node_rank]
    slot_here = Slot(name, node.ranks, node.gpus, threads=orders["slot"]["threads"], seat=orders["slot"]["seat"])
    _lock_for_good(slot_here)
    write_atomically(folder.arrival(node_rank), str(local.free_port()))
    rendezvous = _rendezvous(folder, nodes, node_rank)
    job = local.Job(folder, orders["command"], variables=orders["variables"])
    # By default torchrun would end its ranks at the SIGTERM that warns of pre-emption.
    command = local.supervised(job, local.torchrun(node.ranks, *rendezvous, "--signals-to-handle=SIGQUIT"))
    variables = local.environment(job, dataclasses.replace(slot_here, nodes=nodes))
    variables[supervisor.NOTICE_VARIABLE] = str(folder.notice)
    os.execve(command[0], command, variables)


def _lock_for_good(slot: Slot) -> None:
    """Waits for the locks of the slot's GPUs, and leaves them to the program that replaces this one."""
    while (locks := devices.lock(slot)) is None:
        _wait_or_exit()
    for descriptor in locks:
        os.set_inheritable(descriptor, True)


def _rendezvous(folder: AttemptFolder, nodes: tuple[Node, ...], node_rank: int) -> list[str]:
    """Returns torchrun's options for meeting the other nodes, once the first has named its port."""
    if len(nodes) == 1:
        return list(local.ON_ONE_NODE)
    while not folder.arrival(0).exists():
        _wait_or_exit()
    return [
        f"--nnodes={len(nodes)}",
        f"--node-rank={node_rank}",
        f"--master-addr={nodes[0].address}",
        f"--master-port={folder.arrival(0).read_text()}",
    ]


def _wait_or_exit() -> None:
    """Waits for a moment, and exits if the driver has closed its pipe."""
    readable, _, _ = select.select([sys.stdin], [], [], 0.05)
    if readable:
        sys.exit()


if __name__ == "__main__":
    node_name = os.environ["SLURMD_NODENAME"]
    if sys.argv[1:]:
        become_supervisor(node_name, AttemptFolder(Path(sys.argv[1])))
    else:
        print(json.dumps(dataclasses.asdict(describe(node_name))))
