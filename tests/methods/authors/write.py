"""Write expected.json by running the authors' own code, on the CPU.

    python -m tests.methods.authors.write FOLDER

FOLDER has a checkout of each repository in `SOURCES`, under its key. A model that has no weights here is trained first.
The test scripts run with their own heads, scores and metrics. ltood's small backbone replaces their ResNet, and the
digits replace their data.
"""

import copy
import importlib
import io
import json
import random
import re
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from ltood import methods
from ltood.data.loading.resident import pixels
from tests.methods.authors.inputs import COUNTS, KEPT, LABELS, NETWORK, TRAINED, digits, seeded, with_seeded_heads

HERE = Path(__file__).parent
SOURCES = {
    "pascl": "amazon-science/long-tailed-ood-detection@e578f44",
    "eat": "Stomach-ache/Long-Tailed-OOD-Detection@22314d4",
    "cocl": "mala-lab/COCL@6bd272e",
    "adaptod": "mala-lab/AdaptOD@92137ba",
    "patt": "InaR-design/PATT@63bc89d",
    "ldam": "kaidic/LDAM-DRW@2536330",
    "mislas": "dvlab-research/MiSLAS@0fc381e",
    "glmc": "ynu-yangpeng/GLMC@2c0261c",
    "bcl": "FlamieZhu/Balanced-Contrastive-Learning@f72d070",
}


@contextmanager
def inside(name):
    """Make one repository importable, and give its folder."""
    folder = Path(sys.argv[1]) / name
    with patch.object(sys, "path", [str(folder), *sys.path]), redirect_stdout(io.StringIO()):
        yield folder
    for key in [key for key in sys.modules if key.split(".")[0] in ("utils", "models", "loss", "losses", "methods")]:
        del sys.modules[key]


class FirstStage(Callback):
    def on_train_batch_end(self, trainer, method, *_):
        if trainer.global_step == method.timetable.starts[-1]:
            self.model = copy.deepcopy(method.classifier).eval()


def trained(name):
    """Return the method with its stored weights, and its classifier as the first stage left it."""
    seed_everything(0)
    options = {"stage2_share": 0.2} if name in ("pascl", "eat", "adaptod") else {}
    method = TRAINED[name](**NETWORK, **options, augment={"flip": False, "trivial": 0})
    first, file = FirstStage(), HERE / f"{name}.safetensors"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    if file.exists():
        method.prepare(digits())
        method.classifier.load_state_dict(load_file(file))
        return method.eval(), method.classifier.first_stage
    Trainer(accelerator="cpu", max_epochs=14, callbacks=[first], **quiet).fit(method, datamodule=digits())
    save_file({key: value.contiguous() for key, value in method.classifier.state_dict().items()}, file)
    return method.eval(), getattr(first, "model", None)


def linear(weight, bias):
    layer = nn.Linear(1, 1)
    layer.weight.data, layer.bias.data = weight.detach(), bias.detach()
    return layer


def their_model(name, script, ours):
    if name == "adaptod":  # its network is a backbone and a linear layer, and nothing else
        return nn.Sequential(
            type("Backbone", (nn.Module,), {"forward": lambda _, x: ours.embed(x)})(), ours.head.linear
        )
    model = script["ResNet18"](**{"return_features": True} if name == "patt" else {})
    model.forward_features = ours.embed
    model.linear = layer = ours.head.linear
    for index in range(3 * (name == "eat")):
        setattr(model, f"linear_classfier{index}", linear(layer.weight.chunk(3)[index], layer.bias.chunk(3)[index]))
    if name == "patt":
        model.finalScore.data = ours.head.calibration.clone()
    return model


def tested(name, method, classifier):
    """Return the accuracy and AUROC that the authors' test.py prints for these weights."""
    splits = method.splits
    known, unknown = (
        (pixels(images, splits.preprocessing).permute(0, 3, 1, 2), torch.tensor(images.labels))
        for images in (splits.test, splits.ood["other"])
    )
    with inside(name) as folder, tempfile.TemporaryDirectory() as scratch:
        text = re.sub(r"(?m)^from (datasets?|skimage)\..*", "", (folder / "test.py").read_text())
        script = {"__name__": name}
        exec(re.sub(r"(?<=all_probs\[)(:?)10000", rf"\g<1>{len(known[1])}", text), script)  # AdaptOD's test set size
        args = {
            "metric": "msp",
            "dout": "other",
            "OLC": True,
            "tau": 1,
            "FC": True,
            "data_root_path": "",
            "dataset": "",
        }
        args |= {"noise_type": "None" if name == "cocl" else None, "test_batch_size": 10_000, "num_workers": 0}
        script |= {"args": SimpleNamespace(**args), "model": their_model(name, script, classifier), "odc": 3}
        script |= {
            "test_loader": [known],
            "ood_loader": [unknown],
            "SCOODDataset": lambda *_, **k: TensorDataset(*unknown),
        }
        script |= {"fp": (log := MagicMock()), "save_dir": scratch, "device": "cpu", "test_transform": None}
        script |= {"img_num_per_cls": splits.counts, "num_classes": 7, "get_scores_fn": script.get("get_msp_scores")}
        script["prior"] = torch.tensor(splits.counts / splits.counts.sum()).float()
        random.seed(0)
        with torch.no_grad():
            script["val_cifar"](*["other"] * (name == "patt"))
    written = "".join(call.args[0] for call in log.write.call_args_list)
    return {key: round(100 * float(re.search(rf"{key}: ([\d.]+)", written)[1]), 2) for key in ("ACC", "auroc")}


def patts_calibration():
    with inside("patt"):
        model = importlib.import_module("models.resnet").ResNet18(5)
        model.linear.weight.data = seeded("weight", 5, 512)
        prior = torch.tensor(COUNTS) / sum(COUNTS)
        model.Classbalanced_Calibration(
            seeded("known", 10, 512), seeded("aux", 8, 512), LABELS, torch.arange(10) % 5, prior, 0, 5
        )
        return model.forward_Score()[:8].tolist()


def ldam():
    weight = with_seeded_heads(methods.LDAMDRW).classifier.head.linear.weight
    with inside("ldam") as folder:
        head = importlib.import_module("models.resnet_cifar").NormedLinear(1, 1)
        head.weight.data = weight.T
        lines = (folder / "cifar_train.py").read_text().partition("== 'DRW':\n")[2].splitlines()[:7]
        found = []
        for epoch in (0, 160):
            names = {"np": np, "torch": torch, "epoch": epoch, "cls_num_list": COUNTS, "args": MagicMock()}
            exec("\n".join(line.strip() for line in lines), names)
            loss = importlib.import_module("losses").LDAMLoss(COUNTS, weight=names["per_cls_weights"])
            found.append(loss(head(seeded("features", 8, 16)), LABELS).item())
        return found


def mislas():
    head = with_seeded_heads(methods.MiSLAS).classifier.head
    with inside("mislas"):
        theirs = importlib.import_module("methods")
        logits, scaling = head.linear(seeded("features", 8, 16)), theirs.LearnableWeightScaling(5)
        scaling.learned_norm.data = head.scale.data[None]
        first = theirs.mixup_criterion(F.cross_entropy, logits, LABELS, LABELS.roll(1), KEPT)
        return [first.item(), theirs.LabelAwareSmoothing(COUNTS, 0.4, 0.1)(scaling(logits), LABELS).item()]


def glmc():
    """Their training loop runs for one step, with each image's partner the one before it."""
    ours, found = with_seeded_heads(methods.GLMC), []
    with inside("glmc/GLMC-2023"):
        for epoch in (0, 160):
            features = iter(seeded("features", 16, 16).chunk(2))

            def forward(images, train, features=features):
                z = ours.projection(h := next(features))
                return ours.plain_head(h), ours.classifier.head(h), z, ours.prediction(z)

            args = MagicMock(lr=0, weight_decay=0, label_weighting=1.2, contrast_weight=4, num_classes=5)
            args.configure_mock(epochs=200, start_epoch=epoch)
            model, views = MagicMock(side_effect=forward, parameters=ours.parameters), torch.zeros(2, 8, 3, 8, 8)
            loaders = [(views, LABELS)], None, [(views, LABELS.roll(1))]
            trainer = importlib.import_module("Trainer").Trainer(args, model, *loaders, COUNTS)
            with patch("numpy.random.beta", lambda *_: KEPT), patch("torch.Tensor.backward", autospec=True) as backward:
                backward.side_effect = InterruptedError
                try:
                    trainer.train()
                except InterruptedError:
                    found.append(backward.call_args.args[0].item())
    return found


def bcl():
    ours = with_seeded_heads(methods.BCL)
    with inside("bcl"):
        theirs = importlib.import_module("models.resnext")
        theirs.model_dict["features"] = [nn.Identity, 16]
        model = theirs.BCLModel(5, "features")
        model.head, model.head_fc = ours.project_features, ours.project_weights
        model.fc.weight.data = ours.classifier.head.linear.weight.T
        projected, logits, centres = model(seeded("features", 24, 16))
        views = torch.stack(projected.chunk(3)[1:], 1)
        contrast = importlib.import_module("loss.contrastive").BalSCL(COUNTS, 0.1)(centres, views, LABELS)
        adjusted = importlib.import_module("loss.logitadjust").LogitAdjust(COUNTS)(logits[:8], LABELS)
        return [(2 * adjusted + 0.6 * contrast).item()]


def main():
    models = {name: trained(name) for name in TRAINED}
    torch.Tensor.cuda = lambda self, *_, **options: self
    torch.cuda.FloatTensor = torch.FloatTensor
    figures = {name: tested(name, method, method.classifier) for name, (method, _) in models.items()}
    figures["pascl"]["auroc"] = tested("pascl", *models["pascl"])["auroc"]  # its README asks for the first stage
    losses = {"LDAMDRW": ldam(), "MiSLAS": mislas(), "GLMC": glmc(), "BCL": bcl()}
    expected = {"sources": SOURCES, "figures": figures, "calibration": patts_calibration(), "losses": losses}
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
