"""Equal shares of a machine, so that runs at the same time leave each other alone and their costs compare."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ltood.api.studies.grid import Job
from ltood.errors import require


@dataclass(frozen=True)
class Slot:
    """What one run at a time may use. With no `cpus` it has the whole machine."""

    environment: dict[str, str] = field(default_factory=dict)
    cpus: frozenset[int] = frozenset()


def visible_gpus() -> list[str]:
    """Return the GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    import torch

    count = torch.cuda.device_count()
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in named.split(",")][:count]
    return [str(index) for index in range(count)]


def usable_cores() -> list[list[int]]:
    """Return the logical CPUs that this process may use, by physical core, since two runs must not share one."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = defaultdict(list)
    for cpu in sorted(cpus):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings.read_text() if siblings.exists() else cpu].append(cpu)
    return list(cores.values())


def share_machine(jobs: Sequence[Job], parallel: int | None) -> list[Slot]:
    """Return `parallel` slots; by default as many as the GPUs allow, and one where there are none."""
    require(parallel is None or parallel >= 1, f"--parallel must be 1 or more, and not {parallel}")
    if parallel == 1 or (parallel is None and len(jobs) <= 1):
        return [Slot()]
    wanted = {str(job.option("trainer.devices") or 1) for job in jobs}
    if not all(count.isdecimal() for count in wanted):
        require(not parallel, "With --parallel each run is given its devices, so trainer.devices must be a count")
        return [Slot()]
    devices = max(map(int, wanted), default=1)
    gpus = [] if all(job.option("trainer.accelerator") == "cpu" for job in jobs) else visible_gpus()
    count = parallel or min(len(gpus) // devices, len(jobs))
    if count <= 1:
        return [Slot()]
    require(
        not gpus or count * devices <= len(gpus),
        f"--parallel {count} needs {count * devices} GPUs, and there are {len(gpus)}. Runs that shared one would "
        "have costs that do not compare.",
    )
    slots = []
    for place, cores in enumerate(_core_shares(count)):
        threads = max(len(cores) // devices, 1)
        if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            threads = min(threads, int(limit))
        environment = {"LTOOD_SHARED_WITH": str(count - 1), "OMP_NUM_THREADS": str(threads)}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[place * devices : (place + 1) * devices])
        slots.append(Slot(environment, frozenset(cpu for core in cores for cpu in core)))
    return slots


def _core_shares(count: int) -> list[list[list[int]]]:
    """Divide the cores equally, leaving the rest idle. With fewer cores than runs, logical CPUs count as cores."""
    cores = usable_cores()
    if len(cores) < count:
        cores = [[cpu] for core in cores for cpu in core]
    require(
        len(cores) >= count, f"{count} runs at a time need a CPU each, and there are {len(cores)}; lower --parallel"
    )
    each = len(cores) // count
    return [cores[place * each : (place + 1) * each] for place in range(count)]
