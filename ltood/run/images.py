"""A run's record of every image that it evaluated, as `images.parquet`: its set, name, label, fold and identity."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ltood import files
from ltood.data.splitting.record import ABSENT, places_of
from ltood.errors import InputError, require
from ltood.features.bank import Bank
from ltood.run.folder import RunFolder


def _table(bank: Bank, key: str) -> pa.Table:
    embedded = bank.by_key()[key]
    names = [embedded.name(row).encode(errors="backslashreplace").decode() for row in range(len(embedded))]
    folds = bank.folds if key == "train" and bank.folds is not None else np.full(len(embedded), ABSENT)
    columns = {"image": names, "label": embedded.labels, "fold": folds, "identity": embedded.digests}
    return pa.table({"set": pa.repeat(key, len(embedded)), **columns})


def _write(folder: RunFolder, tables: list[pa.Table]) -> None:
    with files.atomic(folder.images_file) as file:
        pq.write_table(pa.concat_tables(tables, promote_options="permissive"), file)


def _read(folder: RunFolder) -> pa.Table:
    try:
        return pq.read_table(folder.images_file)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{folder.images_file} is damaged ({error})") from error


def write_images(folder: RunFolder, bank: Bank) -> None:
    """Write the record. Each set's rows are in the order of its features."""
    _write(folder, [_table(bank, key) for key in bank.by_key()])


def add_images(folder: RunFolder, bank: Bank, keys: list[str]) -> None:
    """Add the rows of some sets to a run's record. A run of format 1 or 2 has none, and gets none."""
    if folder.images_file.exists():
        earlier = _read(folder).filter(~pc.field("set").isin(keys))  # a killed extension may have left them
        _write(folder, [earlier, *(_table(bank, key) for key in keys)])


def as_recorded(folder: RunFolder, bank: Bank) -> Bank:
    """Return those of a bank's images that the run evaluated, in its order and with its folds.

    Images that have been added since are passed over, and one that is gone, edited or relabelled is refused.
    """
    table = _read(folder)
    sets, folds = {}, None
    for key, embedded in bank.by_key().items():
        rows = table.filter(pc.field("set") == key)
        labels = rows["label"].to_numpy()
        places = places_of(rows["identity"].to_numpy(), labels, embedded.digests, embedded.labels)
        if len(changed := np.flatnonzero((places == ABSENT) | (embedded.labels[places] != labels))):
            raise InputError(
                f"{len(changed):,} of the images of {key} that {folder} was evaluated on are gone, edited or "
                f"relabelled, such as {rows['image'][changed[0]]}. Evaluate its model into a new folder."
            )
        require(len(places), f"{key} is not among the sets that {folder} was evaluated on")
        sets[key] = embedded.take(places)
        if key == "train" and bank.folds is not None:
            folds = rows["fold"].to_numpy()
    return replace(bank, **bank.arranged(sets), folds=folds)
