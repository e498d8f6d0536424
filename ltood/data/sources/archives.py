"""Zip and tar files, read in place: class folders, or WebDataset's images with a label beside each."""

import mmap
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, cast

from ltood.data.decoding.formats import has_image_suffix
from ltood.data.images import Encoded, ImageSet
from ltood.data.sources.folders import LEFT_BEHIND, SIDECARS, require_classes, tree_table
from ltood.data.sources.settings import Source, question
from ltood.data.sources.table import Column, Table, role_of
from ltood.errors import InputError, require

_BLOCK = 512
_MAX_MEMBER_BYTES = 1 << 30
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)")


class _Mapped(mmap.mmap):
    """A file whose position, unlike an open one's, is not shared with forked workers."""

    def __new__(cls, file: Path) -> "_Mapped":
        with open(file, "rb") as stream:
            return super().__new__(cls, stream.fileno(), 0, access=mmap.ACCESS_READ)

    def seekable(self) -> bool:
        return True


class _Zip:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.content = zipfile.ZipFile(cast(IO[bytes], _Mapped(file)))
        self.members = self.content.NameToInfo

    def read(self, name: str) -> bytes:
        require(self.members[name].file_size <= _MAX_MEMBER_BYTES, f"{self.file}/{name}: larger than 1 GB")
        try:
            return self.content.read(name)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise InputError(f"{self.file}/{name}: {error}") from error


class _Tar:
    """Python's `tarfile` takes minutes to list a million images, so this reads the headers itself."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.members: dict[str, tuple[int, int] | bytes] = {}  # a start and a size, or a sidecar's content
        with open(file, "rb") as stream:
            long_name = None
            start = _BLOCK
            while (header := stream.read(_BLOCK)).strip(b"\0"):
                if header[257:262] != b"ustar":
                    raise InputError(f"{file} is no plain tar file, or is damaged; unpack it first")
                size, kind = int(header[124:136].strip(b"\0 -") or b"0", 8), header[156:157]
                prefix = header[345:500].partition(b"\0")[0] if header[262] == 0 else b""
                name = os.fsdecode(long_name or prefix + b"/" * bool(prefix) + header[:100].partition(b"\0")[0])
                long_name = None
                if kind == b"L":  # GNU's and then POSIX's way to give the next member a long name
                    long_name = stream.read(size).rstrip(b"\0")
                elif kind == b"x":
                    long_name = (stated := _PAX_PATH.search(stream.read(size))) and stated[1]
                elif kind in b"0\0":
                    self.members[name] = stream.read(size) if name.endswith(SIDECARS) else (start, size)
                else:
                    require(kind in b"5g", f"{file}: {name} is a link or a special file; unpack the archive first")
                start = stream.seek(start + size + -size % _BLOCK) + _BLOCK
            require(header, f"{file} is cut off")

    def read(self, name: str) -> bytes:
        if isinstance(member := self.members[name], bytes):
            return member
        with open(self.file, "rb") as stream:
            return os.pread(stream.fileno(), min(member[1], _MAX_MEMBER_BYTES), member[0])


class _Members(Encoded):
    in_threads = True

    def __init__(self, origin: str, members: list[tuple[_Zip | _Tar, str]]) -> None:
        super().__init__(origin)
        self.members = members

    def name(self, row: int) -> str:
        archive, name = self.members[row]
        return f"{archive.file}/{name.removeprefix('./')}"

    def encoded(self, row: int) -> bytes:
        archive, name = self.members[row]
        return archive.read(name)


def read_archives(files: Sequence[Path], source: Source) -> Table:
    """Read archives as one folder. A folder that wraps everything is passed over, and train/ and test/ are splits."""
    members = []
    for file in files:
        try:
            archive = _Zip(file) if file.suffix.lower() == ".zip" else _Tar(file)
        except (zipfile.BadZipFile, ValueError) as error:
            raise error if isinstance(error, InputError) else InputError(f"{file} is damaged: {error}") from None
        names = [name for name in archive.members if not LEFT_BEHIND.search(name)]
        sheet = next((name for name in names if name.lower().endswith((".csv", ".tsv", ".jsonl"))), None)
        if sheet and source.labelled and not source.class_folders:
            found = f"{file} holds the table {sheet}. Unpack it to use that, or take its folders for the classes:"
            raise InputError(question(found, *[source.option(class_folders=True)] * any("/" in own for own in names)))
        members += [(archive, name) for name in sorted(filter(has_image_suffix, names), key=_folder_order)]
    require(members, f"{source.location} holds no images")
    paths = [name.removeprefix("./") for _, name in members]
    while len(tops := {path.partition("/")[0] for path in paths}) == 1 and all(path.count("/") > 1 for path in paths):
        paths = [path.partition("/")[2] for path in paths]
    splits = {}
    if "train" in map(role_of, tops) and any(path.count("/") > 1 for path in paths):
        splits["split"] = Column.of(path.partition("/")[0] for path in paths)
        paths = [path.partition("/")[2] for path in paths]

    def sidecar(row: int, suffix: str) -> bytes | None:
        archive, name = members[row]
        name = name.rpartition(".")[0] + suffix
        return archive.read(name) if name in archive.members else None

    images = ImageSet.unlabelled(_Members(str(source.location), members), len(members))
    table = tree_table(images, paths, sidecar, source)
    require_classes(table, source)
    table.columns.update(splits)
    return table


def _folder_order(path: str) -> str:
    return path.replace("/", "\0")
