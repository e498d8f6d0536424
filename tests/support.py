"""What several test files share."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ltood import cli

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
QUICK = ["--trainer.accelerator", "cpu", "--trainer.max_epochs", 2, "--every_n_epochs", 0, "--wandb.mode", "disabled"]
TINY = ["--config", "demo", *QUICK]


def ltood_in_process(command, *args):
    return cli.run(command, [str(arg) for arg in args])


@contextmanager
def started(*args, **options):
    """A Python process in a group of its own, which is gone afterwards whatever happens."""
    command = [sys.executable, *map(str, args)]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def python(*args, **options):
    with started(*args, **options) as process:
        output = process.communicate(timeout=240)[0]
    return process.returncode, output


def results(folder):
    return json.loads((folder / "results.json").read_text())


def numbers(folder):
    """Everything in a run's results that another evaluation of its model must give again."""
    found = results(folder)
    detectors = {label: record | {"seconds": 0} for label, record in found["detectors"].items()}
    return {"detectors": detectors} | {key: found[key] for key in ("accuracy", "geometry", "data", "model_id")}


def assert_same_weights(first, second):
    a, b = (torch.load(folder / "model.ckpt", weights_only=True)["state_dict"] for folder in (first, second))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def noise(seed, height=20, width=24):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def class_folders(root, sizes, seed=0, shape=(20, 24), suffix=".png"):
    for name, size in sizes.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(size):
            noise(seed := seed + 1, *shape).save(root / name / f"{i}{suffix}")
    return root


@contextmanager
def serving(respond):
    """A server on loopback. `respond(path, body)` gives (status, content, claimed length or None)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content, length = respond(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(content)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_POST = do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
