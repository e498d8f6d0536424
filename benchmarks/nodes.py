"""Two nodes with their own addresses: the link is cut, and the job resumes to an unbroken run's weights.

    sudo python benchmarks/nodes.py

The nodes are network namespaces that a virtual cable joins, so it needs Linux, root and iproute2, and no GPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

NODES = [f"ltood{os.getpid()}{side}" for side in "ab"]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples, and seen only inside the namespaces
PATIENCE = 20  # seconds that a collective waits
STRATEGY = f"""
from datetime import timedelta
from lightning.pytorch.strategies import DDPStrategy

class Impatient(DDPStrategy):
    def __init__(self):
        super().__init__(timeout=timedelta(seconds={PATIENCE}))
"""


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def network() -> Iterator[None]:
    for node in NODES:
        ip(f"netns add {node}")
    try:
        ip(f"link add cable netns {NODES[0]} type veth peer name cable netns {NODES[1]}")
        for node, address in zip(NODES, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {node} {command}")
        yield
    finally:
        for node in NODES:
            ip(f"netns delete {node}")


def start(output: Path, port: int) -> list[subprocess.Popen[bytes]]:
    """Start the same command on both nodes."""
    (plugin := output.parent / "impatient.py").write_text(STRATEGY)
    command = [sys.executable, "-m", "ltood", "train", "--config", "demo", "--output", output, "--plugin", plugin]
    command += ["--trainer.accelerator", "cpu", "--trainer.num_nodes", "2", "--trainer.strategy"]
    command += ["{class_path: impatient.Impatient}"]
    command += ["--trainer.max_epochs", "20", "--every_n_epochs", "0", "--detectors", "[hpm]"]
    command += ["--checkpoint_seconds", "1", "--wandb.mode", "disabled"]
    shared = {
        "MASTER_ADDR": ADDRESSES[0],
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "cable",
        "OMP_NUM_THREADS": "1",
    }
    return [
        subprocess.Popen(["ip", "netns", "exec", node, *command], env=os.environ | shared | {"NODE_RANK": str(rank)})
        for rank, node in enumerate(NODES)
    ]


def statuses(nodes: list[subprocess.Popen[bytes]]) -> list[int]:
    try:
        return [node.wait(timeout=600) for node in nodes]
    finally:
        for node in nodes:
            node.kill()


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch, network():
        unbroken, cut = Path(scratch, "unbroken"), Path(scratch, "cut")
        whole = statuses(start(unbroken, 29500))
        nodes = start(cut, 29501)
        while not (cut / "last.ckpt").exists() and nodes[0].poll() is None:
            time.sleep(0.05)
        ip(f"-n {NODES[1]} link set cable down")
        moment = time.monotonic()
        broken = statuses(nodes)
        seconds = time.monotonic() - moment
        ip(f"-n {NODES[1]} link set cable up")
        resumed = statuses(start(cut, 29502))
        print(f"\nExit statuses: unbroken {whole}; {seconds:.0f} s after the cut {broken}; resumed {resumed}")
        if any(whole) or not all(broken) or any(resumed):
            return 1
        one, other = (torch.load(run / "model.ckpt", weights_only=True)["state_dict"] for run in (unbroken, cut))
    is_same = all(torch.equal(one[key], other[key]) for key in one)
    print("The weights are equal, bit for bit." if is_same else "The weights differ.")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
