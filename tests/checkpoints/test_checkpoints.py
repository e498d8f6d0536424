import hashlib
import json
import os
import zipfile

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

import ltood
from ltood.models.classifier import Architecture, Classifier
from tests.reference.checkpoints import fill
from tests.support import REFERENCE, noise, serving

FOLDER = REFERENCE / "checkpoints"
LAYOUTS = sorted(path.stem for path in (FOLDER / "layouts").iterdir())
NEED_A_FORMAT = {"pascl_cifar10_aux": "pascl", "openood_imagenet": "openood", "openood_imagenet200": "openood"}


def layout(name):
    return json.loads((FOLDER / "layouts" / f"{name}.json").read_text())


@pytest.fixture
def file(tmp_path):
    yield (path := tmp_path / "weights.pth")
    path.unlink(missing_ok=True)  # up to 140 MB each


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts_give_their_own_projects_outputs(name, file):
    fill.save(layout(name), 0, file)
    expected = json.loads((FOLDER / "expected" / f"{name}.json").read_text())
    images = torch.from_numpy(fill.images(layout(name), 0)).permute(0, 3, 1, 2)
    if name in NEED_A_FORMAT:
        with pytest.raises(ltood.InputError, match=f"fit {NEED_A_FORMAT[name]} and .*--format"):
            ltood.load_classifier(file)
    unrelated = [noise(seed) for seed in range(32)] if images.shape[-1] == 32 else None  # they must raise no alarm
    model = ltood.load_classifier(file, NEED_A_FORMAT.get(name), images=unrelated)
    assert not model.training and model.provenance.method == name.split("_")[0]
    with torch.no_grad():
        out = model(images)
        found = {"features": out.features[:, :8], "feature_norm": out.features.norm(dim=1)}
        found |= {"logits": out.logits[:, :10], "logsumexp": out.logits.logsumexp(1)}
        if "aux_logits" in expected:
            found["aux_logits"] = ltood.load_classifier(file, "pascl_aux")(images).logits
    for key, values in found.items():
        np.testing.assert_allclose(values, expected[key], rtol=1e-4, atol=1e-4, err_msg=key)
    assert (out.outlier_score is not None) == ("outlier_score" in expected)
    if out.outlier_score is not None:
        np.testing.assert_allclose(out.outlier_score, expected["outlier_score"], rtol=1e-3)
    assert out.midlevel is not None


def test_a_wrapper_saved_under_numpy_2_opens(file):
    torch.save(fill.checkpoint(layout("pascl_cifar10"), 0), file)
    assert ltood.load_classifier(file).num_classes == 10


@pytest.mark.parametrize(
    ("change", "format", "message"),
    [
        (lambda s: s.pop("block2.layer.1.bn1.running_mean"), None, "missing .block2.layer.1.bn1.running_mean"),
        (lambda s: s.pop("fc.bias"), None, "fc.weight has no bias"),
        (lambda s: s.update(extra=torch.ones(1)), None, "unexplained .extra"),
        (lambda s: s.update({"bn1.bias": torch.ones(3)}), None, "wrong shape"),
        (lambda s: s["conv1.weight"].fill_(torch.nan), None, "NaN"),
        (lambda s: None, "patt", "keys are those of oe, not patt"),
        (lambda s: None, "pascal", "Did you mean 'pascl'"),
    ],
)
def test_weights_that_do_not_fit_are_errors(change, format, message, file):
    change(state := fill.checkpoint(layout("oe_wrn_cifar10"), 0))
    torch.save(state, file)
    with pytest.raises(ltood.InputError, match=message):
        ltood.load_classifier(file, format)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_runs_no_code(file, tmp_path, zipped):
    torch.save({"model": MakesAFolder(tmp_path / "ran")}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ltood.InputError, match="pickled Python object"):
        ltood.load_classifier(file)
    assert not (tmp_path / "ran").exists()


def test_files_that_are_no_checkpoint_are_named_for_what_they_are(file, run):
    whole = (run / "model.ckpt").read_bytes()
    torch.save({"a": torch.ones(999)}, file, _use_new_zipfile_serialization=False)
    cases = [
        (b"\n<!DOCTYPE html><html>Quota exceeded", "HTML page"),
        (whole[: len(whole) // 2], "cut off"),
        (file.read_bytes()[:-100], "cut off"),
        (file.read_bytes()[:150], "cut off"),
        (safetensors.torch.save({"a": torch.ones(99)})[:-8], "cut off"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ]
    for content, message in cases:
        file.write_bytes(content)
        with pytest.raises(ltood.InputError, match=f"weights.pth .*{message}"):
            ltood.load_classifier(file)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("s0/best.ckpt", whole)
    with pytest.raises(ltood.InputError, match="unpack"):
        ltood.load_classifier(file)


def test_a_newer_format_is_refused(file, run):
    content = torch.load(run / "model.ckpt", weights_only=True)
    content["ltood"]["format"] += 1
    torch.save(content, file)
    with pytest.raises(ltood.InputError, match="newer ltood"):
        ltood.load_classifier(file)


def test_downloads_are_cached_whole_and_checked(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path))
    whole, asked = (run / "model.ckpt").read_bytes(), []
    pages = {"/good": (200, whole, None), "/cut": (200, whole[:999], len(whole)), "/page": (200, b"<html>", None)}

    def respond(path, body):
        asked.append(path)
        return pages.get(path.partition("?")[0], (404, b"", None))

    with serving(respond) as url:
        for path, sha256, message in [
            ("/cut", None, "cut off"),
            ("/page", None, "HTML page"),
            ("/gone?token=secret", None, "/gone: HTTP 404.$"),
            ("/good", "0" * 64, "checksum"),
        ]:
            with pytest.raises(ltood.InputError, match=message):
                ltood.load_classifier(url + path, sha256=sha256)
        assert [path for path in (tmp_path / "checkpoints").iterdir() if not path.name.startswith(".")] == []
        asked.clear()
        for _ in range(2):
            assert ltood.load_classifier(f"{url}/good", sha256=hashlib.sha256(whole).hexdigest()).num_classes == 7
    assert asked == ["/good"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18", {"format": "timm"}),
        ("repvgg_a0", {}),
        ("convnext_atto", {}),
        ("deit_tiny_patch16_224", {"backbone": "deit_tiny_patch16_224"}),
        ("mobilenetv3_small_050", {"backbone": "mobilenetv3_small_050"}),
    ],
)
def test_timm_state_dicts_give_timms_logits(name, options, tmp_path):
    theirs = timm.create_model(name, num_classes=5).eval()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=theirs))
    assert_same_logits(
        ltood.load_classifier(tmp_path / "w.safetensors", **options), theirs, transform, [noise(0, 300, 411)]
    )


@pytest.mark.parametrize(("name", "format"), [("resnet18", "torchvision"), ("convnext_tiny", None)])
def test_torchvision_state_dicts_give_torchvisions_logits(name, format, file):
    theirs = torchvision.models.get_model(name, num_classes=5).eval()
    torch.save(theirs.state_dict(), file)
    transform = torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()
    assert_same_logits(ltood.load_classifier(file, format), theirs, transform, [noise(0, 333, 280)])


@torch.no_grad()
def assert_same_logits(ours, theirs, transform, pictures):
    images = torch.from_numpy(np.stack([ours.preprocessing.crop(picture) for picture in pictures]))
    out = ours(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(out.logits, theirs(torch.stack([*map(transform, pictures)])), rtol=1e-4, atol=1e-4)
    assert out.midlevel is not None


def test_a_pretrained_model_gives_timms_logits_on_real_images(reference_data):
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=theirs))
    folder = reference_data / "imagenet_sample"
    files = sorted(folder.glob("full_size/*"))[:12] + sorted(folder.glob("val/*/*"))[::20]
    ours = ltood.load_classifier("resnet18.a1_in1k")
    assert_same_logits(ours, theirs, transform, [Image.open(file).convert("RGB") for file in files])
    assert ours.provenance.classes[0] == "n01440764"


def test_a_vit_whose_normalisation_is_in_doubt_is_not_guessed(file):
    with torch.device("meta"):
        state = timm.create_model("vit_base_patch16_224").state_dict()
    torch.save({key: torch.zeros(1).expand(value.shape) for key, value in state.items()}, file)
    with pytest.raises(ltood.InputError, match="but not their normalisation"):
        ltood.load_classifier(file)


@pytest.mark.parametrize(("backbone", "stem", "side"), [("resnet18", "cifar", 4), ("repvgg_a0", "cifar", 2)])
def test_the_cifar_stem_keeps_the_resolution(backbone, stem, side):
    model = Classifier.build(Architecture(backbone, 3, stem), ltood.Preprocessing(32))
    assert model.backbone.forward_features(torch.zeros(2, 3, 32, 32)).shape[-1] == side


def test_images_of_the_wrong_size_are_refused(run):
    with pytest.raises(ltood.InputError, match=r"\(N, 3, 16, 16\)"):
        ltood.load_classifier(run)(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
