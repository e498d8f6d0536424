"""The step from an evaluation to a run's folder."""

from typing import Any

import numpy as np

from ltood import files
from ltood.data.images import ImageSet
from ltood.data.sources.lists import format_list
from ltood.data.splitting.folds import ALWAYS_TRAINED
from ltood.data.splitting.splits import Splits
from ltood.detectors import save_detector
from ltood.errors import InputError
from ltood.evaluation.score import MAX_SAVED_BYTES, Scored
from ltood.evaluation.summary import Evaluation
from ltood.features.bank import Bank
from ltood.features.bankfile import save_bank, size_of
from ltood.run.folder import RunFolder
from ltood.runtime.progress import note

MAX_KEPT_BANK_BYTES = 1_000_000_000


def write_bank(folder: RunFolder, bank: Bank, save_features: bool | None) -> None:
    if save_features is None and size_of(bank) > MAX_KEPT_BANK_BYTES:
        note(
            f"The features take {size_of(bank) / 1e9:.1f} GB, so they are not kept; `--save_features true` keeps them."
        )
    elif save_features is not False:
        save_bank(bank, folder.bank_file)


def write_detectors(folder: RunFolder, scored: dict[str, Scored], model_id: str) -> None:
    for label, one in scored.items():
        if one.detector is None:
            note(f"The fitted {label} is over {MAX_SAVED_BYTES >> 20} MB, so it is not saved for `ltood predict`.")
            continue
        try:
            save_detector(one.detector, folder.detector_file(label), fitted_to=model_id)
        except InputError as error:
            if isinstance(error.__cause__, OSError):
                raise
            note(f"{error}. Its figures are kept, but `ltood predict` cannot use it.")


def write_evaluation(folder: RunFolder, evaluation: Evaluation, train: ImageSet | None) -> None:
    """The results go last: they mark the run as finished."""
    scoring = evaluation.scoring
    write_detectors(folder, scoring.scored, evaluation.results["model_id"])
    folder.write_scores({label: one.scores for label, one in scoring.scored.items()})
    if evaluation.mistakes:
        folder.write_mistakes(evaluation.mistakes)
    if train and scoring.folds is not None:
        for fold in np.setdiff1d(scoring.folds, [ALWAYS_TRAINED]).tolist():
            _write_list(folder, f"fold{fold + 1}", train.take(scoring.folds == fold), is_made=True)
    folder.write_results(evaluation.results)


def write_splits(folder: RunFolder, splits: Splits) -> None:
    """Which images the run used, as image lists."""
    for role, key, images in splits.items():
        _write_list(folder, key, images, is_made=splits.held_out and role in ("train", "val"))


def _write_list(folder: RunFolder, name: str, images: ImageSet, is_made: bool) -> None:
    """Images that are no files cannot be listed as a source. A split that ltood made names their rows all the same."""
    text: Any = format_list(images)
    if text is None and is_made:
        text = "".join(f"{images.name(index)} {label}\n" for index, label in enumerate(images.labels))
    if text:
        files.write(folder.split_file(name), text)
