"""The step from an evaluation to a run's folder."""

import numpy as np

from ltood import files
from ltood.data.images import ImageSet
from ltood.data.sources.lists import format_list
from ltood.data.splitting.folds import ALWAYS_TRAINED
from ltood.data.splitting.splits import Splits
from ltood.evaluation import suspects
from ltood.evaluation.score import Scored
from ltood.evaluation.summary import Evaluation
from ltood.features.bank import Bank
from ltood.features.bankfile import save_bank, size_of
from ltood.run.folder import RunFolder
from ltood.runtime.progress import note

MAX_KEPT_BANK_BYTES = 1_000_000_000


def write_bank(folder: RunFolder, bank: Bank, save_features: bool | None) -> None:
    """Keep the bank if the user asks for that, or by default if it is not too large."""
    if save_features is None and size_of(bank) > MAX_KEPT_BANK_BYTES:
        note(
            f"The features take {size_of(bank) / 1e9:.1f} GB, so they are not kept; `--save_features true` keeps them."
        )
    elif save_features is not False:
        save_bank(bank, folder.bank_file)


def write_detectors(folder: RunFolder, scored: dict[str, Scored]) -> None:
    for label, one in scored.items():
        if isinstance(one.saved, bytes):
            files.write(folder.detector_file(label), one.saved)
        else:
            note(f"{one.saved}. Its figures are kept, but `ltood predict` cannot use it.")


def write_evaluation(folder: RunFolder, evaluation: Evaluation) -> None:
    """Write all but the results, which mark the run as finished."""
    scored = evaluation.scoring.scored
    write_detectors(folder, scored)
    folder.write_scores({label: one.scores for label, one in scored.items()})
    if evaluation.mistakes:
        folder.write_mistakes(evaluation.mistakes)
    if evaluation.suspects is not None:
        with files.csv_writer(folder.suspects_file, suspects.COLUMNS) as write_row:
            for suspect in evaluation.suspects:
                write_row(*suspect.cells().values())


def write_splits(folder: RunFolder, splits: Splits, folds: np.ndarray | None) -> None:
    """List the images that the run used, and its folds, so that each list can be a source."""
    for role, key, images in splits.items():
        _write_list(folder, key, images, is_made=splits.held_out and role in ("train", "val"))
    for fold in () if folds is None else np.setdiff1d(folds, [ALWAYS_TRAINED]).tolist():
        _write_list(folder, f"fold{fold + 1}", splits.train.take(folds == fold), is_made=True)


def _write_list(folder: RunFolder, name: str, images: ImageSet, is_made: bool) -> None:
    """Write one list. Images that are no files cannot be a source, but a split that ltood made names their rows."""
    text = format_list(images)
    if text is None and is_made:
        text = "".join(f"{images.name(index)} {label}\n" for index, label in enumerate(images.labels))
    if text:
        files.write(folder.split_file(name), text)
