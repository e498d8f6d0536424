"""Finding a finished run's images again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ltood.data.duplicates.checks import identified
from ltood.data.duplicates.roles import without_copies
from ltood.data.module import LongTailData
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.models.classifier import Classifier
from ltood.pipeline.finish import request_of
from ltood.results import began_in_format1
from ltood.run.folder import RunFolder


def data_config_of(folder: RunFolder, root: Path | None = None) -> dict[str, Any]:
    """The run's `data` section. `root` replaces its own, for data that has moved."""
    config = folder.read_config()
    require(config and config["data"]["train"], f"{folder} does not record where its images are")
    assert config is not None
    return config["data"] | ({"root": str(root)} if root else {})


def splits_of(folder: RunFolder, model: Classifier, root: Path | None = None, training_only: bool = False) -> Splits:
    """With `training_only`, the OOD sets are not read and no image is checked."""
    section = data_config_of(folder, root)
    if training_only:
        section.update(ood=None, ood_val=None)
        splits = LongTailData(**section).listed(request_of(model))
        return replace(splits, train=replace(splits.train, bits=model.preprocessing.bits))
    is_format1 = began_in_format1(folder.results)  # that read ood_val only to tune, and kept the copies
    if is_format1 and not any(key.startswith("ood_val_") for key in folder.results["data"]["sizes"]):
        section["ood_val"] = None
    splits = identified(LongTailData(**section).listed(request_of(model)), model.preprocessing)
    return splits if is_format1 else without_copies(splits)
