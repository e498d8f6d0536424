"""Parquet files in the Hugging Face layout."""

import json
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ltood.data.images import Encoded, ImageSet, digest
from ltood.errors import InputError, require, unknown
from ltood.progress import progress


class Spool(Encoded):
    """Encoded images, copied to a nameless temporary file: Parquet has no cheap access to one row."""

    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self.file, self.ends = tempfile.TemporaryFile(), [0]  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, data: bytes) -> None:
        self.ends.append(self.ends[-1] + self.file.write(data))

    def encoded(self, row: int) -> bytes:
        return os.pread(self.file.fileno(), self.ends[row + 1] - self.ends[row], self.ends[row])

    def sample(self, row: int) -> bytes:
        return digest(self.encoded(row))


def read_parquet(
    files: list[Path], origin: str, labelled: bool, image_column: str | None, label_column: str | None
) -> ImageSet:
    spool, labels, classes = Spool(origin), list[int](), None
    for file in files:
        try:
            with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
                schema = table.schema_arrow
                images = _choose(file, schema, "image_column", image_column, _image_columns(schema))
                columns = [images]
                if labelled:
                    columns.append(_choose(file, schema, "label_column", label_column, _labels(schema)))
                    require(
                        pa.types.is_integer(schema.field(columns[1]).type),
                        f"{file}: the column '{columns[1]}' must hold whole numbers",
                    )
                    names = _class_names(schema, columns[1])
                    require(file == files[0] or names == classes, f"{file} and {files[0]} differ in classes")
                    classes = names
                batches = table.iter_batches(256, columns=columns)
                for batch in progress(batches, f"Reading {file}", total=-(-table.metadata.num_rows // 256)):
                    for cell in batch[images].to_pylist():
                        spool.append(_encoded(cell, file))
                    found = batch[columns[1]].to_pylist() if labelled else [None] * len(batch)
                    labels += [-1 if label is None else label for label in found]
            spool.file.flush()
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{file} cannot be read as Parquet: {error}") from error
    require(labels, f"{origin} holds no images")
    return ImageSet.whole(spool, labels, classes)


def _encoded(cell: Any, file: Path) -> bytes:
    cell = cell if isinstance(cell, dict) else {"bytes": cell}
    if isinstance(cell.get("bytes"), bytes):
        return cell["bytes"]
    require(cell.get("path"), f"{file} has a row with no image")
    return (file.parent / cell["path"]).read_bytes()


def _image_columns(schema: pa.Schema) -> list[str]:
    def holds_bytes(kind: pa.DataType) -> bool:
        return kind.get_field_index("bytes") >= 0 if pa.types.is_struct(kind) else pa.types.is_binary(kind)

    return [field.name for field in schema if holds_bytes(field.type)]


def _labels(schema: pa.Schema) -> list[str]:
    usual = [name for name in schema.names if name.lower() in ("label", "labels", "fine_label")]
    return usual or [name for name in schema.names if _class_names(schema, name)]


def _choose(file: Path, schema: pa.Schema, option: str, given: str | None, likely: list[str]) -> str:
    if given is not None and given not in schema.names:
        raise unknown(f"column of {file}", given, schema.names)
    require(given or len(likely) == 1, f"{file}: set `{option}` to one of {', '.join(schema.names)}")
    return given or likely[0]


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    feature = info.get("features", {}).get(column)
    return feature.get("names") if isinstance(feature, dict) else None
