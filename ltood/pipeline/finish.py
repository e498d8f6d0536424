"""From a trained model to a finished run: extract, score, write, prove. Every run goes this way."""

import shutil

import torch

from ltood.checkpoints.foreign.custom import Network
from ltood.data.splitting.splits import Splits
from ltood.errors import RunError
from ltood.evaluation.score import ScoringOptions
from ltood.evaluation.scorer import Scorer
from ltood.evaluation.summary import evaluate_bank
from ltood.features.bank import Bank
from ltood.features.extractor import Extractor, extract
from ltood.models.classifier import Classifier
from ltood.pipeline.proof import StaleFeaturesError, prove_detectors, prove_model
from ltood.run.folder import RunFolder
from ltood.run.images import write_images
from ltood.run.write import write_bank, write_evaluation, write_splits
from ltood.runtime import processes
from ltood.runtime.inference import evaluating, first_ranks_buffers


def finish_model(
    model: Classifier,
    splits: Splits,
    options: ScoringOptions,
    folder: RunFolder,
    workers: int,
    network: Network | None = None,
) -> None:
    """Evaluate a model into its folder. Every process calls this, and the first writes.

    `network` is the user's own, if the folder's checkpoint needs it to open.
    """
    extractor = Extractor(model, workers)
    with evaluating(model, extractor.device), first_ranks_buffers(model):
        if bank := extract(extractor, splits):
            write_splits(folder, splits, bank.folds)
            scorer = Scorer(bank.train, bank.weight, bank.bias, extractor, extractor.device)
            try:
                _finish(bank, options, folder, scorer, network)
            except StaleFeaturesError as error:
                raise _after_stale_features(error, extractor, folder) from error
        processes.from_first(None)  # the others wait here, where no GPU watchdog times them out


def _after_stale_features(error: RunError, extractor: Extractor, folder: RunFolder) -> RunError:
    """Remove what stale features have touched, and return the error to raise."""
    if extractor.cache is None:
        return RunError(f"{error} Its file has changed meanwhile, or the network mixes the images of a batch.")
    shutil.rmtree(extractor.cache.folder, ignore_errors=True)
    folder.model_file.unlink()  # its head may have been fitted to them
    return RunError(f"{error} The feature cache {extractor.cache.folder} was stale, and is now empty. Run this again.")


def finish_bank(bank: Bank, options: ScoringOptions, folder: RunFolder, device: torch.device) -> None:
    """Evaluate features that have no model."""
    _finish(bank, options, folder, Scorer(bank.train, bank.weight, bank.bias, device=device), None)


def _finish(bank: Bank, options: ScoringOptions, folder: RunFolder, scorer: Scorer, network: Network | None) -> None:
    """Score, write and prove. The results go last, and mark the run as finished."""
    write_images(folder, bank)
    write_bank(folder, bank, options.save_features)
    evaluation = evaluate_bank(bank, options, folder.path.absolute().name, scorer)
    write_evaluation(folder, evaluation)
    pending = folder.with_results(evaluation.results)
    if scorer.extractor and scorer.extractor.model.architecture:  # otherwise the folder holds no model
        prove_model(pending, evaluation.scoring, bank, scorer, network)
    prove_detectors(pending, evaluation.scoring, bank, scorer)
    folder.write_results(evaluation.results)


def require_no_failure(folder: RunFolder) -> None:
    """Fail a finished run in which a detector crashed. Its other results stay."""
    if failed := folder.results.get("failed"):
        causes = "; ".join(f"{label} failed ({cause})" for label, cause in failed.items())
        raise RunError(
            f"{causes}. The other results are kept in {folder}. Once that is mended, add the detector with "
            f"`ltood extend {folder} --detectors {','.join(failed)}`."
        )
