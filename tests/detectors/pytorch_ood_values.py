"""Writes tests/reference/detectors/pytorch_ood.json. The tests need only `small_network` from here.

pip install pytorch-ood==0.4.0
python -m tests.detectors.pytorch_ood_values
"""

import json

import numpy as np
import torch
from torch import nn

import ltood
from tests.support import REFERENCE


def small_network():
    """A model with seeded weights, 120 training images and 12 queries."""
    rng = np.random.RandomState(0)
    backbone = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 40, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    preprocessing = ltood.Preprocessing(size=8, mean=(0.5, 0.5, 0.5), std=(0.2, 0.25, 0.3))
    model = ltood.Classifier(backbone, nn.Linear(40, 3), preprocessing, midlevel="1").eval()
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(rng.normal(0, 0.2, parameter.shape)).float()
    images = rng.rand(132, 3, 8, 8) * rng.rand(132, 3, 1, 1) * 255
    return model, *torch.from_numpy(images.astype(np.uint8)).split(120)


def main():
    from pytorch_ood import detector as peer

    bank = {key: torch.from_numpy(value) for key, value in np.load(REFERENCE / "detectors" / "bank.npz").items()}
    train, labels, queries = bank["train_features"], bank["train_labels"], bank["query_features"]
    head = nn.Linear(32, 10).requires_grad_(False)
    head.load_state_dict({"weight": bank["weight"], "bias": bank["bias"]})

    def entry(source, scores, **params):
        rounded = [float(f"{score:.7g}") for score in scores.tolist()]
        return {"params": params, "source": f"pytorch-ood 0.4.0, {source}", "scores": rounded}

    def on_features(detector):
        return detector.fit_features(train, labels).predict_features(queries)

    sphere = nn.functional.normalize
    relative = peer.RMD(None).fit_features(sphere(train), labels).predict_features(sphere(queries))
    matching = peer.KLMatching(None).fit_logits(head(train)).predict_logits(head(queries))
    on_the_bank = {
        "rmds_pp": entry("RMD on unit features, times N", len(train) * relative),
        "nnguide": entry("NNGuide", on_features(peer.NNGuide(None, head, k=10)), k=10),
        "lts": entry("LTS", peer.LTS(None, head).predict_features(queries)),
        "she": entry("SHE", on_features(peer.SHE(None, head))),
        "vra": entry("VRA", peer.VRA(None, head).fit_feature_maps(train, labels).predict_feature_maps(queries)),
        "kl_matching": entry("KLMatching", matching),
    }

    model, images, asked = small_network()
    plain = nn.Sequential(model.backbone, model.head)
    coverage = peer.NACUE(plain, [model.backbone[1], model.backbone]).fit([(images / 255 - model.mean) / model.std])
    nac = entry("NACUE", coverage.predict((asked / 255 - model.mean) / model.std), alpha=100, enough=50)
    text = json.dumps({"on_the_bank": on_the_bank, "on_the_small_network": {"nac": nac}})
    (REFERENCE / "detectors" / "pytorch_ood.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
