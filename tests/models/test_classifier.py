"""The Classifier, its backbones and its preprocessing."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ltood
from ltood.checkpoints.load import load_classifier
from ltood.models.classifier import Architecture, Classifier
from ltood.models.networks import Narrow
from tests.models.networks import QUARTER, Cosine, ResNet, seasoned
from tests.support import REFERENCE


@pytest.mark.parametrize(
    ("name", "parameters"),  # as He et al., Huang et al., and Zagoruyko and Komodakis state them, in millions
    [("ResNet32", 0.46), ("resnet110", 1.7), ("densenet_bc", 0.8), ("wrn", 2.2)],
)
def test_the_cifar_networks_have_their_papers_sizes(name, parameters):
    model = Classifier.build(Architecture(name, 10), ltood.Preprocessing(8))
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(parameters, rel=0.04)


def test_narrows_pooling_has_adaptive_poolings_gradients_with_ties():
    maps = torch.randint(3, (4, 5, 4, 4)).float().contiguous(memory_format=torch.channels_last).requires_grad_()
    upstream = torch.randn(4, 5, 1, 1)
    ours, theirs = (
        torch.autograd.grad(pool(maps), maps, upstream)[0] for pool in (Narrow()[3], nn.AdaptiveMaxPool2d(1))
    )
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


@pytest.mark.parametrize("name", ["wrn", "test_efficientnet"])
def test_filters_have_their_gradients_strides_as_ddp_wants(name):
    model = Classifier.build(Architecture(name, 3), ltood.Preprocessing(16))
    filters = [weight for weight in model.parameters() if weight.ndim == 4]
    gradients = torch.autograd.grad(model(torch.rand(2, 3, 16, 16)).logits.sum(), filters)
    assert [gradient.stride() for gradient in gradients] == [weight.stride() for weight in filters]


@pytest.mark.parametrize("is_split", [False, True])
def test_a_classifier_is_exported_for_any_batch_size(is_split):
    onnxruntime = pytest.importorskip("onnxruntime")
    if is_split:
        model = load_classifier(seasoned(ResNet(head=Cosine(32, 5, 16.0))), preprocessing=QUARTER | {"size": 16})
    else:
        model = seasoned(
            Classifier.build(Architecture("narrow", 5, backbone_args={"widths": [4, 8]}), ltood.Preprocessing(16))
        )
    images = torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    for batch in (images[:1], images):
        expected = [part.detach() for part in model(batch).named().values()]
        assert len(expected) == 3
        torch.testing.assert_close([part for part in program.module()(batch) if part is not None], expected)
        found = session.run(None, {"images": batch.numpy()})
        torch.testing.assert_close([*map(torch.from_numpy, found)], expected, rtol=1e-4, atol=1e-4)


def test_a_last_layer_needs_no_bias():
    model = Classifier(nn.Flatten(), linear := nn.Linear(192, 7, bias=False), ltood.Preprocessing(8))
    out = model(torch.rand(2, 3, 8, 8))
    torch.testing.assert_close(out.logits, linear(out.features))
    assert model.head.affine()[1].tolist() == [0] * 7


def test_format_1_keeps_its_scale_of_16_bit_files_and_says_how_far_it_came(tmp_path):
    finished = load_classifier(REFERENCE / "format1")
    assert (finished.preprocessing.bits, finished.provenance.progress) == (16, None)
    torch.save(torch.load(REFERENCE / "format1" / "model.ckpt") | {"global_step": 12}, tmp_path / "last.ckpt")
    assert load_classifier(tmp_path / "last.ckpt").provenance.progress == {"steps": 12, "planned_steps": None}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"size": "32"}, "whole number"),
        ({"size": 32.5}, "whole number"),
        ({"size": 64, "resize": 32}, "resize must be 64 to"),
        ({"mean": [125.3, 123.0, 113.9]}, "divide these by 255"),
        ({"std": [0.2, float("nan"), 0.2]}, "std needs 3 values"),
        ({"std": [0.2, 0, 0.2]}, "above 0"),
        ({"mean": 0.5}, "mean needs 3 values"),
        ({"mean": "000"}, "mean needs 3 values"),
        ({"interpolation": "bicubik"}, "Did you mean 'bicubic'"),
        ({"squash": "no"}, "true or false"),
        ({"bits": 4}, "8 to 16"),
        ({"sdt": [1, 1, 1]}, "Did you mean 'std'"),
        ("automatic", "is auto, or"),
    ],
)
def test_preprocessing_is_checked_before_the_file_is_read(values, message):
    with pytest.raises(ltood.InputError, match=message):
        load_classifier("no_such_file.pth", preprocessing=values)


def test_a_new_size_moves_the_resize():
    stock = ltood.Preprocessing(224, 256)
    changes = [{"size": 32}, {"size": 112}, {"size": 299}, {"size": 112, "resize": 120}, {"squash": True}]
    assert [stock.changed(change).side for change in changes] == [32, 128, 342, 120, 256]


def test_any_pil_image_is_cropped_to_8_bit_rgb():
    deep = Image.fromarray(np.full((9, 12), 400, np.uint16))
    assert (ltood.Preprocessing(8, bits=10).crop(deep) == np.full((8, 8, 3), 100)).all()
    assert (ltood.Preprocessing(8).crop(Image.new("RGBA", (9, 9))) == np.full((8, 8, 3), 255)).all()
