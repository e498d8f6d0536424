"""Extract, score and write, one after another. The callback and `ltood evaluate` both call this."""

import torch

from ltood.data.module import Request
from ltood.data.splitting.folds import require_divisible
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.evaluation.protocol import NOTHING_HELD_OUT
from ltood.evaluation.score import NO_TUNING_DATA, Options
from ltood.evaluation.summary import evaluate_bank
from ltood.features.bank import Bank
from ltood.features.extract import extract
from ltood.features.network import Network
from ltood.models.classifier import Classifier
from ltood.run.folder import RunFolder
from ltood.run.write import write_bank, write_evaluation, write_splits
from ltood.runtime import processes
from ltood.runtime.inference import evaluating, first_ranks_buffers


def request_of(model: Classifier) -> Request:
    """What a trained model asks of the data. It gets a part of `train` as `val` only if its training left that out."""
    origin = model.provenance
    return Request(
        model.num_classes, origin.classes, model.preprocessing, None, origin.held_out, origin.trained_outliers
    )


def require_evaluable(splits: Splits, options: Options, is_frozen: bool) -> None:
    """Refuse now what would otherwise fail after the long work."""
    require(splits.val or splits.test or is_frozen, NOTHING_HELD_OUT)
    if is_frozen and not splits.val:
        require_divisible(splits.train)
    require(not options.tune or (splits.val and splits.ood_val), NO_TUNING_DATA)


def network_of(model: Classifier, workers: int) -> Network:
    return Network(model, workers, caches=model.provenance.probe is not None)


def evaluate_model(model: Classifier, splits: Splits, options: Options, folder: RunFolder, workers: int) -> None:
    """Every process calls this, and the first writes the folder."""
    network = network_of(model, workers)
    with evaluating(model, network.device), first_ranks_buffers(model):
        if processes.rank_and_size()[0] == 0:
            write_splits(folder, splits)
        if bank := extract(network, splits):
            write_bank(folder, bank, options.save_features)
            score_and_write(bank, options, folder, network.device, network)
        processes.from_first(None)  # the others wait here, where no GPU watchdog times them out


def score_and_write(
    bank: Bank, options: Options, folder: RunFolder, device: torch.device, network: Network | None = None
) -> None:
    evaluation = evaluate_bank(bank, options, folder.path.absolute().name, network, device)
    write_evaluation(folder, evaluation, bank.train.images)
