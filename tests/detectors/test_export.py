"""A detector's forward goes through torch.export and ONNX, for any batch size."""

import pytest
import torch
from torch import nn

import ltood
from ltood.detectors import DEFAULT, Training
from ltood.detectors.scores import neighbours

FEATURES = torch.rand(700, 96, generator=torch.Generator().manual_seed(0))
WEIGHT = FEATURES[:7] - 0.5


class Together(nn.Module):
    """Several detectors in one graph, as each export takes seconds."""

    def __init__(self, names):
        super().__init__()
        training = Training({"features": FEATURES, "midlevel": FEATURES[:, :8]}, torch.arange(700) % 7, WEIGHT)
        self.detectors = nn.ModuleList(ltood.create_detector(name).fit_on(training) for name in names)

    def forward(self, features):
        logits = features @ WEIGHT.T
        outputs = {"features": features, "logits": logits, "midlevel": features[:, :8], "outlier_score": logits[:, 0]}
        return torch.stack([d(**{name: outputs[name] for name in d.reads}).double() for d in self.detectors])


def test_exported_detectors_give_the_same_scores(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(neighbours, "BANK_ROWS", 300)  # as for a large bank
    module = Together([*DEFAULT, "knn", "hpm_ratio", "native", "ash_s"]).eval()
    program = torch.export.export(module, (FEATURES[:3],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    onnx = torch.onnx.export(program, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(onnx.model_proto.SerializeToString())
    for queries in (FEATURES[:1] ** 2, torch.cat([FEATURES[:300] ** 2, torch.zeros(1, 96)])):
        expected = module(queries)
        torch.testing.assert_close(program.module()(queries), expected, rtol=1e-4, atol=1e-5)
        [found] = session.run(None, {"features": queries.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-5)
