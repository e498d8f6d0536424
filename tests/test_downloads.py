import hashlib
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ltood import InputError
from ltood.runtime import downloads
from ltood.runtime.downloads import download

CHUNK = 1 << 16
CONTENT = b"".join(hashlib.sha256(bytes([byte])).digest() * 64 for byte in range(128))  # four chunks
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


class Handler(BaseHTTPRequestHandler):
    """Serves ranges as RFC 9110 describes. Each of the server's `faults` spoils one response."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if not server.has_ranges or self.headers.get("If-Range", server.tag) != server.tag:
            start = 0
        server.starts.append(start)
        if fault in ("refuse", "lack") or start >= len(server.content):
            self.send_error({"refuse": 503, "lack": 404}.get(fault, 416))
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(server.content) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(server.content) - 1}/{len(server.content)}")
        if server.tag:
            self.send_header("ETag", server.tag)
        self.end_headers()
        if fault == "stall":
            server.done.wait(10)
        else:
            self.wfile.write(server.content[start : start + CHUNK if fault == "cut" else None])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(downloads, "PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(content=CONTENT, tag='"1"', has_ranges=True, faults=[], starts=[], done=threading.Event())
        server.url = f"http://me:hunter2@127.0.0.1:{server.server_port}/a.bin?token=hunter2"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def test_a_download_states_its_size_and_happens_once(server, tmp_path, capsys):
    with ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: download(server.url, tmp_path / "a", CHECKSUM), range(3)))
    assert all(file.read_bytes() == CONTENT for file in files) and server.starts == [0]
    said = capsys.readouterr().err
    assert "a.bin (0.3 MB)" in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("tag", "has_ranges", "checksum", "starts"),
    [
        ('"1"', True, None, [0, CHUNK, 2 * CHUNK]),
        (None, True, CHECKSUM, [0, CHUNK, 2 * CHUNK]),
        (None, True, None, [0, 0, 0]),
        ('"1"', False, CHECKSUM, [0, 0, 0]),
    ],
)
def test_it_resumes_where_that_is_safe(server, tag, has_ranges, checksum, starts, tmp_path):
    vars(server).update(tag=tag, has_ranges=has_ranges, faults=["cut", "cut"])
    assert download(server.url, tmp_path / "a", checksum).read_bytes() == CONTENT and server.starts == starts


@pytest.mark.parametrize(("tag", "content", "start"), [('"1"', CONTENT, CHUNK), ('"2"', CONTENT[::-1], 0)], ids="ab")
def test_a_later_call_continues_the_same_version_only(server, tag, content, start, tmp_path):
    server.faults = ["cut", *["refuse"] * 3]
    with pytest.raises(InputError, match=r"HTTP 503\. Run the command again"):
        download(server.url, tmp_path / "a")
    assert not (tmp_path / "a").exists()
    vars(server).update(tag=tag, content=content)
    assert download(server.url, tmp_path / "a").read_bytes() == content and server.starts[-1] == start


def test_a_failing_server_is_tried_again(server, tmp_path):
    server.faults = ["refuse", "refuse"]
    assert download(server.url, tmp_path / "a", CHECKSUM).read_bytes() == CONTENT


def test_a_part_that_is_too_long_and_a_damaged_copy_are_replaced(server, tmp_path):
    (tmp_path / ".a.partial").write_bytes(CONTENT + b"more")
    (tmp_path / "a").write_bytes(b"damaged")
    assert download(server.url, tmp_path / "a", CHECKSUM).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"faults": ["stall"] * 3}, "silent for 0.2 seconds"),
        ({"faults": ["cut"] * 9, "has_ranges": False}, "cut off"),
        ({"faults": ["refuse"] * 3}, "HTTP 503"),
        ({"faults": ["lack"]}, "HTTP 404"),
        ({"content": b"<html>moved</html>"}, "does not have the SHA-256 checksum"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(server, changes, message, tmp_path, monkeypatch):
    if "silent" in message:
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    vars(server).update(changes)
    with pytest.raises(InputError, match=message) as caught:
        download(server.url, tmp_path / "a", CHECKSUM)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) and "a" not in os.listdir(tmp_path)
