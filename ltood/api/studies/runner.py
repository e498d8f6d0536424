"""Running a study's jobs, a process each: no run inherits another's warm caches, or its failure."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ltood.api.studies.grid import Job
from ltood.api.studies.slots import Slot
from ltood.errors import AlreadyFinishedError, InputError

ALREADY_FINISHED = AlreadyFinishedError.status
TRAIN = (sys.executable, "-m", "ltood", "train")
POLL_SECONDS = 0.2
LOG_EVERY_SECONDS = 60  # where the output is a file, which cannot be redrawn
STOP_SECONDS = 30


@dataclass(frozen=True)
class Attempt:
    """A job that has been started, with its output going to `log`."""

    job: Job
    process: subprocess.Popen[bytes]
    log: Path

    def last_lines(self, count: int) -> list[str]:
        """Return the end of its log. A progress bar's latest state counts as a line."""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - 4096, 0))
            lines = [Text.from_ansi(line).plain.strip() for line in file.read().decode(errors="replace").splitlines()]
        return [line for line in lines if line][-count:]


def run_jobs(jobs: Sequence[Job], slots: Sequence[Slot], logs: Path) -> list[Job]:
    """Run the jobs, and return those that failed. With several slots, their output goes to files in `logs`."""
    with _termination_as_exit():
        failed = _in_turn(jobs) if len(slots) == 1 else _side_by_side(jobs, slots, logs)
    return [job for job in jobs if job in failed]


@contextmanager
def _termination_as_exit() -> Iterator[None]:
    """Turn SIGTERM into an exit that stops the runs. It would otherwise leave them going."""
    if threading.current_thread() is not threading.main_thread():  # no other can have a handler
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()  # which does nothing to one that has ended
    for process in processes:
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def _in_turn(jobs: Sequence[Job]) -> set[Job]:
    failed = set()
    for number, job in enumerate(jobs, 1):
        print(f"\n[{number}/{len(jobs)}] {job.folder}", flush=True)
        process = subprocess.Popen([*TRAIN, *job.args])
        try:
            status = process.wait()
        finally:
            _stop([process])
        if status == ALREADY_FINISHED:
            print("Skipped.")
        elif status:
            failed.add(job)
    return failed


def _start(job: Job, slot: Slot, logs: Path) -> Attempt:
    log = logs / f"{job.folder.name}.log"
    try:
        logs.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            file.write(b"\n" if file.tell() else b"")  # an earlier attempt may have ended in a progress bar
            file.write(f"$ {job.command_line}\nStarting.\n".encode(errors="replace"))
            file.flush()
            environment = os.environ | slot.environment | {"PYTHONUNBUFFERED": "1"}
            command = [*TRAIN, *job.args]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
    except OSError as error:
        raise InputError(f"Cannot start a run with its log in {log}: {error.strerror}") from error
    if hasattr(os, "sched_setaffinity"):
        with suppress(ProcessLookupError):  # Python has not yet started any thread, and those to come inherit this
            os.sched_setaffinity(process.pid, slot.cpus)
    return Attempt(job, process, log)


def _outcome(attempt: Attempt) -> str:
    status = attempt.process.returncode
    if status in (0, ALREADY_FINISHED):
        return "Skipped." if status else "Finished."
    return "\n    ".join([f"Failed with status {status}. The end of {attempt.log}:", *attempt.last_lines(3)])


def _side_by_side(jobs: Sequence[Job], slots: Sequence[Slot], logs: Path) -> set[Job]:
    waiting = deque(jobs)
    running: dict[int, Attempt] = {}  # by the slot's place
    failed = set()
    console = Console(highlight=False)
    next_log = time.monotonic() + LOG_EVERY_SECONDS
    try:
        with Live(console=console, transient=True, auto_refresh=False) as display:
            while waiting or running:
                for place, slot in enumerate(slots):
                    if waiting and place not in running:
                        running[place] = _start(waiting.popleft(), slot, logs)
                time.sleep(POLL_SECONDS)
                for place in [place for place, attempt in running.items() if attempt.process.poll() is not None]:
                    attempt = running.pop(place)
                    if attempt.process.returncode not in (0, ALREADY_FINISHED):
                        failed.add(attempt.job)
                    count = f"[{len(jobs) - len(waiting) - len(running)}/{len(jobs)}]"
                    console.print(Text(f"{count} {attempt.job.folder}: {_outcome(attempt)}"), soft_wrap=True)
                if console.is_terminal:
                    display.update(_board(list(running.values()), len(waiting), len(failed)), refresh=True)
                elif time.monotonic() > next_log:
                    next_log += LOG_EVERY_SECONDS
                    console.print(_board(list(running.values()), len(waiting), len(failed)), soft_wrap=True)
    finally:
        _stop([attempt.process for attempt in running.values()])
    return failed


def _board(running: Sequence[Attempt], waiting: int, failed: int) -> Text:
    lines = [f"{len(running)} running, {waiting} waiting, {failed} failed"]
    lines += [f"  {attempt.job.folder.name}: {''.join(attempt.last_lines(1))}" for attempt in running]
    return Text("\n".join(lines), no_wrap=True, overflow="ellipsis")
