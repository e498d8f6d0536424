"""Parquet files in the Hugging Face layout."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ltood.data.images import ImageSet, Spool
from ltood.data.sources.columns import given_column, only_column
from ltood.data.sources.listed import Finder
from ltood.data.sources.settings import Source
from ltood.data.sources.table import Column, Table
from ltood.errors import InputError, require
from ltood.runtime.progress import progress

_BATCH = 256


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as content:
            yield content
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from error


def image_columns(file: Path) -> list[str]:
    """Return the columns that hold the images themselves, and not only their paths."""

    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    with _opened(file) as content:
        return [field.name for field in content.schema_arrow if holds_bytes(field.type)]


def read_parquet(files: Sequence[Path], source: Source) -> Table:
    """Read the shards of one set. A file without images is a table of paths."""
    with_images = image_columns(files[0])
    cells: dict[str, list] = {}
    classes: dict[str, list[str] | None] = {}
    size = 0
    for file in files:
        with _opened(file) as content:
            schema = content.schema_arrow
            size += content.metadata.num_rows
            for name in (field.name for field in schema if not pa.types.is_nested(field.type)):
                if name not in with_images:
                    own = _class_names(schema, name)
                    require(classes.setdefault(name, own) == own, f"{file} and {files[0]} differ in classes")
                    cells.setdefault(name, []).extend(content.read([name])[name].to_pylist())
    columns = {name: Column.typed(values, classes[name]) for name, values in cells.items() if len(values) == size}
    if not with_images:
        return Finder(source).table_from({name: Column(own.values, own.codes) for name, own in columns.items()})
    given = source.image_column
    heading = given_column(source, given, with_images) if given else only_column(source, "image_column", with_images)
    return Table(size, columns, lambda origin, rows: _spooled(files, heading, origin, rows))


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    feature = info.get("features", {}).get(column)
    return feature.get("names") if isinstance(feature, dict) else None


def _spooled(files: Sequence[Path], column: str, origin: str, rows: np.ndarray) -> ImageSet:
    """Copy the images of `rows` to a temporary file, as Parquet has no cheap access to one row."""
    spool = Spool(origin)
    wanted = set(rows.tolist())
    for file in files:
        with _opened(file) as content:
            require(column in content.schema_arrow.names, f"{file} has no column '{column}'")
            batches = content.iter_batches(_BATCH, columns=[column])
            for batch in progress(batches, f"Reading {file}", total=-(-content.metadata.num_rows // _BATCH)):
                for cell in batch[column].to_pylist():
                    spool.append(_encoded(cell, file) if len(spool) in wanted else b"")
            spool.file.flush()
    return ImageSet.unlabelled(spool, len(spool)).take(rows)


def _encoded(cell: dict | bytes | None, file: Path) -> bytes:
    cell = cell if isinstance(cell, dict) else {"bytes": cell}
    if isinstance(cell.get("bytes"), bytes):
        return cell["bytes"]
    return (file.parent / cell["path"]).read_bytes() if cell.get("path") else b""
