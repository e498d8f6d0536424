"""The sbatch examples on a real SLURM of one host, each with a requeue.

    apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
    python benchmarks/slurm.py [train] [study] [without_srun]

It needs root, two CPUs and `ltood` beside this Python. The daemons and jobs run in a network of their own, which has
only loopback, and use only a temporary folder. They end with this script, so a SLURM that is installed is not touched.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
EPOCHS = 6
DEMO = ["--config", "demo", "--trainer.accelerator", "cpu", "--trainer.max_epochs", EPOCHS, "--every_n_epochs", 0]
DEMO += ["--detectors", "[hpm]", "--checkpoint_seconds", 0, "--wandb.mode", "disabled"]
# The examples ask for GPUs, so the node declares four files as such.
CONFIG = """
ClusterName=ltood
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:4
PartitionName=all Nodes=localhost Default=YES
"""


def call(*args: object) -> str:
    return subprocess.run(list(map(str, args)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited five minutes for {what}.")
        time.sleep(0.2)


@contextmanager
def daemon(*args: str) -> Iterator[None]:
    with open(f"{args[0]}.log", "w") as log, subprocess.Popen(args, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with 127.0.0.1 alone, SLURM can resolve no address
    call("hostname", "localhost")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for index in range(4):
        (folder / f"gpu{index}").touch()
    for name in ("state", "spool"):
        (folder / name).mkdir()
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    call("mungekey", "--keyfile", folder / "munge.key")
    places = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as stack:
        stack.enter_context(daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *places))
        wait_until((folder / "munge.socket").exists, "munged")
        stack.enter_context(daemon("slurmctld", "-D"))
        stack.enter_context(daemon("slurmd", "-D"))
        wait_until(lambda: call("sinfo", "--noheader", "--format=%t") == "idle", "the node")
        yield


def about(job: str, field: str) -> list[str]:
    """One value for each of a job's tasks."""
    return call("squeue", "--noheader", "--array", "--states=all", f"--jobs={job}", f"--Format={field}").split()


def has_ended(job: str) -> bool:
    return set(about(job, "State")) <= {"COMPLETED", "FAILED", "CANCELLED"}


def requeue(job: str, run: Path) -> None:
    """Once there is a checkpoint, send the signal that SLURM sends a minute before the time limit."""
    wait_until(lambda: (run / "last.ckpt").exists() or has_ended(job), "a checkpoint")
    call("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: about(job, "State") == ["PENDING"] or has_ended(job), "the requeue")
    call("scontrol", "update", f"JobId={job}", "StartTime=now")  # or it would wait two minutes


def is_whole(run: Path, devices: int) -> bool:
    if not (run / "results.json").exists():
        return False
    results = json.loads((run / "results.json").read_text())
    epochs = [point["epoch"] for point in results["history"]]
    return results["cost"]["devices"] == devices and epochs == list(range(1, EPOCHS + 1))


def submit(log: str, *args: object) -> str:
    return call("sbatch", "--parsable", "--cpus-per-task=1", f"--output={log}", *args)


def train() -> dict[str, bool]:
    job = submit("train.log", "--nodes=1", "--ntasks-per-node=2", EXAMPLES / "train.sbatch", *DEMO, "--output", "train")
    requeue(job, Path("train"))
    wait_until(lambda: has_ended(job), "the training")
    return {
        "train.sbatch is requeued once": about(job, "RestartCnt") == ["1"],
        "it resumes": "Resuming" in Path("train.log").read_text(),
        "it completes every epoch on two ranks": about(job, "State") == ["COMPLETED"] and is_whole(Path("train"), 2),
    }


def study() -> dict[str, bool]:
    options = [*DEMO, "--methods", "pc_erm", "--seeds", 0, 1, "--output", "study"]
    job = submit("study-%a.log", "--array=0-1%1", EXAMPLES / "study.sbatch", *options)
    runs = [Path(f"study/pc_erm-seed{seed}") for seed in (0, 1)]
    requeue(f"{job}_0", runs[0])
    wait_until(lambda: has_ended(job), "the study")
    return {
        "study.sbatch requeues only the signalled task": sorted(about(job, "RestartCnt")) == ["0", "1"],
        "that task resumes": "Resuming" in Path("study-0.log").read_text(),
        "both shards complete": about(job, "State") == ["COMPLETED"] * 2 and all(is_whole(run, 1) for run in runs),
    }


def without_srun() -> dict[str, bool]:
    command = "ltood train --config demo --trainer.accelerator cpu --trainer.devices 2 --output alone"
    job = submit("alone.log", "--nodes=1", "--ntasks-per-node=2", "--wrap", command)
    wait_until(lambda: has_ended(job), "the refusal")
    return {"a script without srun is refused": "not started by srun" in Path("alone.log").read_text()}


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    missing = [name for name in ("ltood", "munged", "slurmctld", "slurmd", "sbatch", "ip") if not shutil.which(name)]
    if missing or os.geteuid() != 0:
        sys.exit(f"{__doc__}\nMissing: {', '.join(missing) or 'root'}")
    jobs = {job.__name__: job for job in (train, study, without_srun)}
    names = [name for name in sys.argv[1:] if name != "--isolated"] or list(jobs)
    if not jobs.keys() >= set(names):
        sys.exit(__doc__)
    if "--isolated" not in sys.argv or os.getpid() != 1:
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, __file__, "--isolated", *names])
    folder = Path(tempfile.mkdtemp(prefix="ltood-slurm-"))
    os.chdir(folder)
    print(f"The logs are in {folder}.", flush=True)
    with cluster(folder):
        print(call("sinfo", "--version"), flush=True)
        checks = {claim: holds for name in names for claim, holds in jobs[name]().items()}
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':6} {claim}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
