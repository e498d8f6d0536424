"""The job of `evaluate`."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from ltood.api.config.parser import RunConfig
from ltood.api.job import cluster
from ltood.api.job.base import Job, announcements
from ltood.api.job.trainer import make_fabric
from ltood.checkpoints.load import load_classifier
from ltood.checkpoints.own import factory_of, save_classifier, with_mirror
from ltood.data.loading.loaders import EvalLoader
from ltood.data.preprocessing import Preprocessing
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.evaluation.calibration import NOTHING_HELD_OUT
from ltood.features.bankfile import load_bank
from ltood.features.extractor import Extractor, model_id
from ltood.methods.engine.learner import Learner
from ltood.models.classifier import Classifier
from ltood.pipeline.checks import require_class_orders, require_evaluable, sample_size
from ltood.pipeline.finish import finish_bank, require_no_failure
from ltood.provenance import Provenance, stated_cost
from ltood.runtime.downloads import public_url
from ltood.runtime.progress import is_first_process, note

_LOADING = ("format", "backbone", "preprocessing", "sha256", "weights", "network", "network_args", "head", "stem")


class EvaluationJob(Job):
    """Evaluates a checkpoint, a module or a feature bank."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.source = config.option("checkpoint")
        has_source = self.source is not None
        require(has_source != bool(config.option("features")), "Give either --checkpoint or --features")
        require(has_source or config.option("mirror") is None, "--mirror needs --checkpoint: a bank has no images")
        del self.resolved["model"]  # a training recipe is accepted for its data; the model is the checkpoint's
        if isinstance(self.source, str) and self.source.startswith(("http://", "https://")):
            self.resolved["checkpoint"] = public_url(self.source)

    def require_same_inputs(self) -> None:
        if self.source is None:
            same = load_bank(Path(self.config.option("features")).expanduser()).model_id
        else:
            model = self.load_model()
            self.require_same_images(self._meet_data(model))
            same = model_id(model)
        require(same == self.folder.results["model_id"], f"{self.folder} holds another model. Use a new output.")

    def run(self) -> None:
        fabric = make_fabric(self.config.trainer_options)
        with self.holding(fabric.strategy):
            if self.source is not None:
                self._evaluate_model(fabric)
            elif is_first_process():
                self._evaluate_bank(fabric.strategy.root_device)

    def _evaluate_model(self, fabric: Fabric) -> None:
        model = self.load_model()
        note(f"Loaded {model.provenance.method}: {model.summary()}")
        if model.provenance.evidence:
            note(model.provenance.evidence["summary"])
        with cluster.checking_once(fabric.strategy):
            splits = self._meet_data(model)
            require_evaluable(model, splits, self.config.scoring)
            extractor = Extractor(model.to(fabric.strategy.root_device))
            require_class_orders(extractor, splits, is_stated=bool(self.config.option("classes")))
        for sentence in announcements(splits):
            note(sentence)
        self.begin(model.provenance.method, splits.name)
        if is_first_process() and model.architecture:
            save_classifier(model, self.folder.model_file)
        is_module = isinstance(self.source, nn.Module) and not isinstance(self.source, Classifier | Learner)
        self.evaluate(fabric, model, splits, self.source if is_module else self.config.option("network"))

    def _meet_data(self, model: Classifier) -> Splits:
        """Return the model's sets, and give it what they settle: the depth of its images and the classes' sizes."""
        splits = self.config.datamodule.splits_for(model.data_request())
        model.preprocessing = splits.preprocessing or model.preprocessing
        model.head.calibrate(splits.counts)  # a downloaded COCL model does not record them
        return splits

    def load_model(self) -> Classifier:
        """Read the model, with all that the options say of it."""
        option = self.config.option
        source = self.source.classifier if isinstance(self.source, Learner) else self.source
        source = copy.deepcopy(source) if isinstance(source, Classifier) else source  # the caller's stays as it is
        model = load_classifier(source, **{name: option(name) for name in _LOADING}, images=self._sample)
        if model.architecture and model.provenance.train_fingerprint is None:  # the weights are from elsewhere
            model.architecture.code = model.own_code(factory_of(option("network")))
        provenance = self._with_statements(model.provenance)
        if names := option("classes"):
            require(
                len(names) == model.num_classes, f"--classes has {len(names)} names, for {model.num_classes} outputs"
            )
            provenance = replace(provenance, classes=[str(name) for name in names])
        if option("mirror") not in (None, model.mirrors):
            _require_mirrorable(model)
            assert model.architecture is not None
            model.architecture.mirror = option("mirror")
            provenance = with_mirror(provenance, option("mirror"))
        model.provenance = provenance
        return model

    def _sample(self, preprocessing: Preprocessing) -> Tensor:
        """Return some training images, against which a downloaded model's normalisation is checked."""
        images = self.config.datamodule.sources.training_source().spread(sample_size(preprocessing.size))
        loader = EvalLoader(replace(images, bits=preprocessing.bits), preprocessing, torch.device("cpu"))
        return torch.cat([batch.images for batch in loader])

    def _with_statements(self, provenance: Provenance) -> Provenance:
        """Add the name and the cost that the user has stated."""
        option = self.config.option
        if name := option("method"):
            provenance = replace(provenance, method=name, recipe=f"{provenance.recipe} as {name}")
        if option("train_seconds") is not None:
            cost = stated_cost(option("train_seconds"), option("train_devices"), option("train_device_name"))
            provenance = replace(provenance, cost=cost)
        return provenance

    def _evaluate_bank(self, device: torch.device) -> None:
        file = self.config.option("features")
        bank = load_bank(Path(file).expanduser())
        require(bank.val or bank.test or bank.folds is not None, f"{file}: {NOTHING_HELD_OUT}")
        name = self.resolved["data"]["name"] or bank.name
        bank = replace(bank, name=name, provenance=self._with_statements(bank.provenance))
        self.begin(bank.provenance.method, bank.name)
        finish_bank(bank, self.config.scoring, self.folder, device)
        self.publish()
        require_no_failure(self.folder)


def _require_mirrorable(model: Classifier) -> None:
    origin = model.provenance
    require(model.architecture and not origin.probe, "--mirror is for a checkpoint that was trained with flips")
    require(
        model.mirrors or (origin.settings or {}).get("model.augment.flip", True),
        "--mirror is refused: this model was trained without flips, so a mirror image may be of another class",
    )
