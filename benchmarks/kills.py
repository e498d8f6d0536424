"""Kill runs at random moments, run the same command again, and compare the weights with an unbroken run's.

    python benchmarks/kills.py [--runs 30] [--seed 0]

The runs take turns over six methods, on one and two CPU processes. The signal is SIGKILL or SIGTERM, to the
first process, the second, or all. The moment is uniform within start-up, training or evaluation, as long as the
unbroken run took over each. Training is the shortest of them here, so it gets three rounds in five. Checkpoints
are written every 50 ms, so that many kills land in a write.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import torch

CASES = [("PASCL", 1), ("PCERM", 2), ("AdaptOD", 1), ("EAT", 2), ("PATT", 1), ("COCL", 2)]
PATIENCE = 120
MARKS = ["config.yaml", "last.ckpt", "model.ckpt", "results.json"]  # each phase runs from one file to the next
ROUNDS = [1, 0, 1, 2, 1]  # the phase that each pass over the cases aims at


def start(method: str, devices: int, folder: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "ltood", "train", "--config", "demo", "--model", method, "--output", str(folder)]
    command += ["--trainer.accelerator", "cpu", "--trainer.devices", str(devices), "--trainer.max_epochs", "10"]
    command += ["--checkpoint_seconds", "0.05", "--every_n_epochs", "0"]
    command += ["--detectors", "hpm", "--wandb.mode", "disabled"]
    command += ["--model.stage2_share", "0.4"] * (method in ("PASCL", "AdaptOD", "EAT"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, start_new_session=True, **quiet)


def wait_for(file: Path, job: subprocess.Popen[bytes]) -> float:
    while not file.exists() and job.poll() is None:
        time.sleep(0.01)
    return time.monotonic()


def members(job: subprocess.Popen[bytes]) -> list[int]:
    """The job's living processes."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,pgid=,stat="], capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in table.splitlines())
    return sorted(int(pid) for pid, group, state in rows if int(group) == job.pid and state[0] != "Z")


def hangs(job: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while job.poll() is None or members(job):
        if time.monotonic() > deadline:
            os.killpg(job.pid, signal.SIGKILL)
            return True
        time.sleep(0.2)
    return False


def weights(folder: Path) -> dict[str, torch.Tensor]:
    return torch.load(folder / "model.ckpt", weights_only=True)["state_dict"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, tally, lengths = random.Random(options.seed), Counter[str](), {}
    with tempfile.TemporaryDirectory() as scratch:
        for i in range(options.runs):
            method, devices = CASES[i % len(CASES)]
            whole, folder = Path(scratch, method), Path(scratch, str(i))
            if method not in lengths:
                job = start(method, devices, whole)
                lengths[method] = [b - a for a, b in pairwise([wait_for(whole / mark, job) for mark in MARKS])]
                if job.wait(PATIENCE):
                    sys.exit(f"The unbroken {method} run failed")
            aim = ROUNDS[i // len(CASES) % len(ROUNDS)]
            wait_for(folder / MARKS[aim], job := start(method, devices, folder))
            time.sleep(rng.random() * lengths[method][aim])
            kind, victim = rng.choice([signal.SIGKILL, signal.SIGTERM]), rng.choice(["first", "last", "all"])
            with suppress(ProcessLookupError, IndexError):
                os.kill({"first": job.pid, "all": -job.pid, "last": members(job)[-1]}[victim], kind)
            hung = hangs(job)
            phase = next(mark for mark in reversed(MARKS) if (folder / mark).exists())
            false_success = job.returncode == 0 and phase != "results.json"
            hung |= hangs(start(method, devices, folder))
            expected = weights(whole)
            same = (folder / "results.json").exists() and all(
                torch.equal(expected[k], v) for k, v in weights(folder).items()
            )
            tally.update(
                {"identical": same, "hung": hung, "exited 0 unfinished": false_success, f"killed after {phase}": 1}
            )
            print(
                f"{i + 1}: {method} x{devices}, {kind.name} to {victim} after {phase}: same {same}, hung {hung}",
                flush=True,
            )
    print(f"Of {options.runs} runs: " + ", ".join(f"{int(count)} {what}" for what, count in tally.items()))
    return int(tally["identical"] < options.runs or tally["hung"] + tally["exited 0 unfinished"] > 0)


if __name__ == "__main__":
    sys.exit(main())
