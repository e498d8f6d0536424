"""Downloads that state their size, time out, resume and are checked."""

import hashlib
import os
import re
import time
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

import requests
from filelock import FileLock

from ltood.errors import InputError, require
from ltood.runtime.progress import note, progress

TIMEOUT_SECONDS = 30  # of silence from the server
_ATTEMPTS = 3  # in a row that get no further
PAUSE_SECONDS = 2  # after a busy or failing server's first refusal, and twice that after its second
_PASSING = (requests.ConnectionError, requests.Timeout, requests.HTTPError, requests.exceptions.ChunkedEncodingError)
_CHUNK = 1 << 16


def public_url(url: str) -> str:
    """Return an address without its password and query, which would end up in messages, results and W&B.

    >>> public_url("https://me:secret@example.org/a.pth?token=secret")
    'https://example.org/a.pth'
    """
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


def download(url: str, file: Path, checksum: str | None = None) -> Path:
    """Fetch `url` into `file`, unless that is there already. The file appears only once it is whole and checked.

    `checksum` is `sha256:HEX` or `md5:HEX`. One process at a time downloads a file, and the next call continues a
    download that was cut off.
    """
    if file.is_file() and _fits(file, checksum):
        return file
    shown = public_url(url)
    part = _Part(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if file.is_file() and _fits(file, checksum):  # another process was first
                return file
            _fetch_whole(url, part, checksum)
            if not _fits(part.content, checksum):
                part.discard()
                kind, _, expected = str(checksum).partition(":")
                raise InputError(f"{shown} does not have the {kind.upper().replace('SHA', 'SHA-')} checksum {expected}")
            os.replace(part.content, file)
            part.discard()
    except OSError as error:  # which requests' errors are; their text repeats the whole URL, so they are not chained
        kept = " Run the command again to continue it." if part.size else ""
        raise InputError(f"Cannot download {shown}: {_cause(error)}.{kept}") from None
    return file


class _Part:
    """What has arrived of a file, and the server's mark (ETag or date) of the version that it came from."""

    def __init__(self, file: Path) -> None:
        self.content = file.with_name(f".{file.name}.partial")
        self.version = file.with_name(f".{file.name}.version")

    @property
    def size(self) -> int:
        return os.path.getsize(self.content) if os.path.isfile(self.content) else 0

    def range_headers(self, is_checked: bool) -> dict[str, str]:
        """Return the headers that ask for the rest, or none if two versions might be joined without it showing."""
        version = self.version.read_text() if self.version.exists() else ""
        if not self.size or not (version or is_checked):
            return {}
        return {"Range": f"bytes={self.size}-"} | ({"If-Range": version} if version else {})

    def start(self, response: requests.Response) -> None:
        self.content.write_bytes(b"")
        tag = response.headers.get("ETag", "")
        is_strong = tag and not tag.startswith("W/")  # If-Range takes no weak tag
        self.version.write_text(tag if is_strong else response.headers.get("Last-Modified", ""))

    def discard(self) -> None:
        self.content.unlink(missing_ok=True)
        self.version.unlink(missing_ok=True)


def _fetch_whole(url: str, part: _Part, checksum: str | None) -> None:
    furthest = part.size
    failures = 0
    while True:
        try:
            _fetch_rest(url, part, checksum)
            return
        except _PASSING as error:
            status = error.response.status_code if error.response is not None else None
            if status and status < 500 and status != requests.codes.too_many_requests:
                raise
            failures = 0 if part.size > furthest else failures + 1
            furthest = max(furthest, part.size)
            if failures == _ATTEMPTS:
                raise
            time.sleep(PAUSE_SECONDS * failures if status else 0)


def _fetch_rest(url: str, part: _Part, checksum: str | None) -> None:
    rest = part.range_headers(is_checked=bool(checksum))
    headers = rest | {"Accept-Encoding": "identity"}  # a range of compressed bytes is not a range of the file
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        is_partial = response.status_code == requests.codes.partial_content
        if not (rest and response.status_code == requests.codes.range_not_satisfiable):
            response.raise_for_status()
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if is_partial and span and int(span[1]) == part.size:
            _receive(url, response, part, int(span[2]))
            if part.size < int(span[2]):
                raise requests.ConnectionError
        elif response.ok and not is_partial:
            part.start(response)
            length = response.headers.get("Content-Length", "")
            _receive(url, response, part, int(length) if length.isdecimal() else None)
        else:
            require(rest, f"Cannot download {public_url(url)}: the server sends only a part of it")
            part.discard()
            _fetch_rest(url, part, checksum)


def _receive(url: str, response: requests.Response, part: _Part, total: int | None) -> None:
    size = "size unknown" if total is None else f"{total / 1e6:,.1f} MB"
    start = f", from {part.size / 1e6:,.1f} MB on" if part.size else ""
    note(f"Downloading {public_url(url)} ({size}{start}) into {part.content.parent}")
    bar = progress(None, "Downloading", total=total, initial=part.size, unit="B", unit_scale=True)
    with bar, open(part.content, "ab") as output:
        for chunk in response.iter_content(_CHUNK):
            bar.update(output.write(chunk))


def _fits(file: Path, checksum: str | None) -> bool:
    if not checksum:
        return True
    kind, _, expected = checksum.partition(":")
    with open(file, "rb") as content:
        found = hashlib.file_digest(content, lambda: hashlib.new(kind, usedforsecurity=False))
    return found.hexdigest() == expected.strip().lower()


def _cause(error: OSError) -> str:
    if not isinstance(error, requests.RequestException):
        return f"{error.strerror}: {error.filename}" if error.filename else str(error.strerror)
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.Timeout) or "timed out" in str(error):
        return f"the server was silent for {TIMEOUT_SECONDS} seconds"
    return f"no connection, or it was cut off ({type(error).__name__})"
