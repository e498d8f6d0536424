"""Starting a training from an earlier run: its weights, and what they cost."""

from dataclasses import replace

from ltood.checkpoints.load import load_classifier
from ltood.data.duplicates.identity import training_fingerprint
from ltood.data.splitting.make import Request
from ltood.data.splitting.splits import Splits
from ltood.errors import require
from ltood.features.extractor import model_id
from ltood.models.classifier import Classifier
from ltood.provenance import Cost, Provenance
from ltood.settings import recipe_of


class EarlierRun:
    """The model that `model.start_from` names."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.model = load_classifier(path)

    def request(self) -> Request:
        """Return a request for the config's own split, with the earlier model's classes and preprocessing."""
        return replace(self.model.data_request(), record=None, hold_out=True)

    def hand_over(self, classifier: Classifier, splits: Splits, image_size: int | None) -> Provenance:
        """Give a new classifier its backbone's weights and those of its head that fit, and return their provenance."""
        origin = self.model.provenance
        is_same = origin.train_fingerprint in (None, training_fingerprint(splits.train))  # or it may have seen `val`
        require(is_same, f"model.start_from: {self.path} was trained on other images or labels than data.train gives")
        old, new = (
            {key: getattr(model.architecture, key) for key in ("backbone", "stem", "backbone_args", "feature_length")}
            for model in (self.model, classifier)
        )
        old["image_size"] = self.model.preprocessing.size
        new["image_size"] = image_size or old["image_size"]
        for key in old:
            require(old[key] == new[key], f"model.start_from: {self.path} has the {key} {old[key]}, not {new[key]}")
        classifier.backbone.load_state_dict(self.model.backbone.state_dict())
        shapes = {key: value.shape for key, value in classifier.head.state_dict().items()}
        fitting = {key: value for key, value in self.model.head.state_dict().items() if value.shape == shapes.get(key)}
        classifier.head.load_state_dict(fitting, strict=False)
        recipe = recipe_of({"recipe": origin.recipe or model_id(self.model), "progress": origin.progress})
        return replace(origin, recipe=recipe, record=None, history=[])


def with_earlier_cost(cost: Cost, earlier: Provenance) -> Cost:
    """Return a cost with that of the run which it started from, in seconds of the later run's devices."""
    before = earlier.cost
    if not (before and before["train_seconds"] and before["devices"] and cost["devices"]):
        return {**cost, "excludes": f"the {earlier.method} model that it started from"}
    seconds = (cost["train_seconds"] or 0) + before["train_seconds"] * before["devices"] / cost["devices"]
    names = dict.fromkeys(f"{before['device_name']} + {cost['device_name']}".split(" + "))
    return {**before, **cost, "train_seconds": seconds, "device_name": " + ".join(names)}
