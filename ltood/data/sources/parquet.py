"""Parquet files in the Hugging Face layout."""

import glob
import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ltood.data.classes.names import label_texts
from ltood.data.images import Encoded, ImageSet, digest
from ltood.data.sources import columns
from ltood.data.sources.columns import Choices, Table
from ltood.data.sources.folders import entries
from ltood.data.sources.tables import label_text
from ltood.errors import InputError, require
from ltood.runtime.progress import progress

_BATCH = 256
_SHARD_NUMBER = re.compile(r"(^|[-_. ])(part|shard|chunk|batch|data)?\d+([-_. ].*)?$")


class Spool(Encoded):
    """Encoded images, copied to a nameless temporary file: Parquet has no cheap access to one row."""

    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.ends = [0]
        weakref.finalize(self, self.file.close)

    def append(self, data: bytes) -> None:
        self.ends.append(self.ends[-1] + self.file.write(data))

    def encoded(self, row: int) -> bytes:
        return os.pread(self.file.fileno(), self.ends[row + 1] - self.ends[row], self.ends[row])

    def sample(self, row: int) -> bytes:
        return digest(self.encoded(row))


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as content:
            yield content
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from error


def _schema(file: Path) -> pa.Schema:
    with _opened(file) as content:
        return content.schema_arrow


def holds_images(file: Path) -> bool:
    """Whether the images themselves are in the file, and not only their paths."""
    return bool(_image_columns(_schema(file)))


def shards(path: Path) -> list[Path]:
    """The Parquet files that a file's name, a pattern or a folder stands for. A folder's are those with images."""
    if path.is_dir():
        files = [path / entry.name for entry in entries(path) if entry.name.lower().endswith(".parquet")]
        return [file for file in files if file.stem.lower() != "metadata" and holds_images(file)]
    if path.suffix.lower() != ".parquet":
        return []
    return [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))


def split_of_each(files: Sequence[Path], in_folder: bool) -> list[str]:
    """Each file's split, by its name. In a folder, files are also apart if more than a shard's number differs.

    >>> split_of_each([Path("x-train-0.parquet"), Path("x-test-0.parquet"), Path("0001.parquet")], True)
    ['train', 'test', '']
    """
    common = os.path.commonpath([file.parent for file in files])
    roles = [_role_in(os.path.relpath(file, common)) for file in files]
    names = [_SHARD_NUMBER.sub("", file.stem.lower()) if in_folder else "" for file in files]
    data_sets = {(role, name.partition("-")[0]) for role, name in zip(roles, names, strict=True)}
    if len(data_sets) > len(set(roles)) and in_folder:  # such as cifar-test and svhn-test
        return names
    return [role or name for role, name in zip(roles, names, strict=True)]


def _role_in(path: str) -> str | None:
    words = re.findall(r"ood[-_]?val[a-z]*|[a-z]+", path.lower())
    roles = [role for role in map(columns.role_of, words) if role]
    return roles[-1] if roles else None


def text_columns(files: Sequence[Path], names: Sequence[str] | None = None) -> Table:
    """The cells of the named columns, or of all that hold single values. A named number comes as its name."""
    table: Table = {}
    for file in files:
        with _opened(file) as content:
            schema = content.schema_arrow
            wanted = [columns.given_column(str(file), name, _simple_columns(schema)) for name in names or []]
            cells = content.read(_simple_columns(schema) if names is None else wanted)
            for name in cells.column_names:
                texts = {None: ""} | dict(enumerate(_class_names(schema, name) or []))
                table.setdefault(name, []).extend(texts.get(cell, str(cell)) for cell in cells[name].to_pylist())
    return table


def split_cells(files: Sequence[Path], origin: str) -> list[str] | None:
    """Each row's split, if a column holds it."""
    table = text_columns(files, columns.likely_split_columns(_simple_columns(_schema(files[0]))))
    column = columns.split_column(origin, table)
    return table[column] if column else None


def read_parquet(path: Path, files: list[Path], labelled: bool, choices: Choices) -> ImageSet:
    origin = f"{path}:{choices.split}" if choices.split else str(path)
    splits = split_of_each(files, path.is_dir())
    if len(set(splits)) > 1:
        files = [files[row] for row in columns.chosen_rows(str(path), splits, replace(choices, role=None))]
        choices = replace(choices, split=columns.ALL if choices.split == columns.ALL else None)
    rows = None
    if cells := split_cells(files, origin):
        rows = columns.chosen_rows(str(path), cells, choices)
    elif columns.role_of(choices.split or "") != splits[0]:
        columns.require_no_split(str(path), choices)

    labels, classes, groups = _labels_and_groups(files, origin, rows, choices) if labelled else (None, None, None)
    spool = _spool(files, origin, choices.image_column, rows)
    if rows is None:
        rows = np.arange(len(spool.ends) - 1)
    require(len(rows), f"{origin} holds no images")
    labels = np.full(len(rows), -1) if labels is None else np.array(labels, dtype=np.int64)
    return ImageSet(spool, rows, labels, classes, groups=groups)


def _spool(files: list[Path], origin: str, image_column: str | None, rows: np.ndarray | None) -> Spool:
    """The images of `rows`, or of all. The other rows keep their place, empty."""
    spool = Spool(origin)
    wanted = None if rows is None else set(rows.tolist())
    for file in files:
        with _opened(file) as content:
            schema = content.schema_arrow
            column = _choose(file, schema, "image_column", image_column, _image_columns(schema))
            batches = content.iter_batches(_BATCH, columns=[column])
            for batch in progress(batches, f"Reading {file}", total=-(-content.metadata.num_rows // _BATCH)):
                for cell in batch[column].to_pylist():
                    is_wanted = wanted is None or len(spool.ends) - 1 in wanted
                    spool.append(_encoded(cell, file) if is_wanted else b"")
            spool.file.flush()
    return spool


def _labels_and_groups(
    files: list[Path], origin: str, rows: np.ndarray | None, choices: Choices
) -> tuple[Any, list[str] | None, np.ndarray | None]:
    schema = _schema(files[0])
    column = _choose(files[0], schema, "label_column", choices.label_column, _label_columns(schema))
    classes = _class_names(schema, column)
    cells = []
    for file in files:
        with _opened(file) as content:
            own = content.schema_arrow
            name = _choose(file, own, "label_column", choices.label_column, _label_columns(own))
            require(_class_names(own, name) == classes, f"{file} and {files[0]} differ in classes")
            cells += content.read([name])[name].to_pylist()
    if rows is not None:
        cells = [cells[row] for row in rows]

    kinds = set(map(type, cells)) - {type(None)}
    require(kinds <= {int, float, str, bool}, f"{origin}: the column '{column}' must hold one number or name a row")
    if kinds <= {int}:
        labels = [-1 if cell is None else cell for cell in cells]
    else:
        labels, classes = label_texts(["" if cell is None else label_text(str(cell)) for cell in cells])

    given = choices.group_column
    likely = [name for name in columns.likely_group_columns(_simple_columns(schema)) if name != column]
    table = text_columns(files, likely if given in (None, columns.NONE) else [str(given)])
    groups = columns.read_groups(origin, table, given)
    return labels, classes, groups if groups is None or rows is None else groups[rows]


def _encoded(cell: Any, file: Path) -> bytes:
    cell = cell if isinstance(cell, dict) else {"bytes": cell}
    if isinstance(cell.get("bytes"), bytes):
        return cell["bytes"]
    require(cell.get("path"), f"{file} has a row with no image")
    return (file.parent / cell["path"]).read_bytes()


def _image_columns(schema: pa.Schema) -> list[str]:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return [field.name for field in schema if holds_bytes(field.type)]


def _simple_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if not pa.types.is_nested(field.type)]


def _label_columns(schema: pa.Schema) -> list[str]:
    usual = [name for name in schema.names if columns.key(name) in columns.LABEL_NAMES]
    with_names = [name for name in schema.names if _class_names(schema, name) and columns.key(name) != "split"]
    return usual or with_names or columns.named(schema.names, columns.ANY_LABEL_NAMES)


def _choose(file: Path, schema: pa.Schema, option: str, given: str | None, likely: list[str]) -> str:
    if given:
        return columns.given_column(str(file), given, schema.names)
    require(len(likely) == 1, f"{file}: set `{option}` to one of {', '.join(schema.names)}")
    return likely[0]


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    feature = info.get("features", {}).get(column)
    return feature.get("names") if isinstance(feature, dict) else None
