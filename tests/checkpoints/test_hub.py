"""Hugging Face's layouts. The models are tiny, and made here."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import ltood
from ltood.checkpoints.own import save_classifier
from ltood.models.backbones import stock_preprocessing
from ltood.models.classifier import Architecture, Classifier
from tests.models.networks import QUARTER, assert_gives, seasoned
from tests.support import noise

transformers = pytest.importorskip("transformers")
NAMES = ["type9", "type10", "ant"]


def saved(kind, folder):
    labels = {"id2label": dict(enumerate(NAMES))}
    if kind == "vit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **sizes, **labels)
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24], depths=[1, 1, 1], **labels)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 48}, image_std=[0.2, 0.3, 0.4])
    model = seasoned(transformers.AutoModelForImageClassification.from_config(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_librarys_logits(model, theirs, source, pictures):
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    out = model(torch.from_numpy(np.stack([*map(model.preprocessing.crop, pictures)])).permute(0, 3, 1, 2))
    expected = theirs(**processor(pictures, return_tensors="pt")).logits
    torch.testing.assert_close(out.logits, expected, rtol=1e-4, atol=1e-4)
    assert out.midlevel is not None


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_transformers_folder_gives_its_logits_and_reloads_without_it(kind, tmp_path):
    theirs = saved(kind, folder := tmp_path / "hf")
    model = ltood.load_classifier(folder)
    assert model.provenance.classes == NAMES
    assert_librarys_logits(model, theirs, folder, [noise(0, 54, 61), noise(1, 90, 70)])
    save_classifier(model, tmp_path / "model.ckpt")
    shutil.rmtree(folder)
    assert_gives(ltood.load_classifier(tmp_path), lambda x: theirs(x).logits)


def test_a_transformers_backbone_trains_all_its_weights_and_reloads_without_it(tmp_path):
    theirs = saved("vit", folder := tmp_path / "My-ViT")
    model = Classifier.build(Architecture(str(folder), 2), stock_preprocessing(str(folder)), pretrained=True)
    x = torch.rand(2, 3, 32, 32)
    out = model.eval()(x)
    torch.testing.assert_close(out.features, theirs.vit(2 * x - 1).last_hidden_state[:, 0])
    out.logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    assert Classifier.build(model.architecture, ltood.Preprocessing(48)).head.width == 16
    save_classifier(model, tmp_path / "model.ckpt")
    shutil.rmtree(folder)
    torch.testing.assert_close(ltood.load_classifier(tmp_path)(x).logits, out.logits)


def test_a_models_own_code_is_never_run(tmp_path):
    saved("vit", tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForImageClassification": "mine.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ltood.load_classifier(tmp_path).num_classes == 3
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mine"}))
    with pytest.raises(ltood.InputError, match="never runs a model's remote code"):
        ltood.load_classifier(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_an_image_processor_is_told_the_option(tmp_path):
    theirs = saved("vit", tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ltood.InputError, match=r"no image processor.*--preprocessing '{size: N, mean: .*, std: "):
        ltood.load_classifier(tmp_path)
    assert_gives(ltood.load_classifier(tmp_path, preprocessing=QUARTER | {"size": 32}), lambda x: theirs(x).logits)


def test_a_backbone_is_not_given_a_random_head(tmp_path):
    saved("vit", tmp_path).vit.save_pretrained(tmp_path)
    with pytest.raises(ltood.InputError, match=r"no trained image classifier.*--model.backbone"):
        ltood.load_classifier(tmp_path)


def test_a_timm_folder_has_its_class_names_and_arguments(tmp_path):
    arguments = {"act_layer": "silu"}
    theirs = seasoned(timm.create_model("test_resnet", num_classes=3, **arguments))
    theirs.pretrained_cfg |= {"input_size": (3, 32, 32)}
    save_for_hf(theirs, tmp_path, {"label_names": NAMES}, arguments, safe_serialization=True)
    model = ltood.load_classifier(tmp_path)
    assert model.provenance.classes == NAMES
    out = assert_gives(model, theirs)
    as_backbone = Classifier.build(Architecture(str(tmp_path), 9), stock_preprocessing(str(tmp_path)), pretrained=True)
    x = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(as_backbone.eval()(x).features, model(x).features)
    assert out.midlevel is not None


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_models_give_their_librarys_logits_on_real_images(name, reference_data):
    folder = reference_data / "imagenet_sample"
    files = sorted(folder.glob("full_size/*"))[:2] + sorted(folder.glob("val/*/*"))[:1]
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    assert_librarys_logits(
        ltood.load_classifier(name), theirs, name, [Image.open(file).convert("RGB") for file in files]
    )
