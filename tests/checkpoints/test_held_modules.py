"""The modules that people already hold, and torchvision's two that have side heads."""

import lightning as L
import pytest
import timm
import torch
import torchmetrics
import torchvision
from torch import nn
from torch.utils.data import DataLoader

import ltood
from ltood.checkpoints.own import PREFIX, save_classifier
from ltood.models.classifier import Architecture, Classifier
from tests.models.networks import QUARTER, ResNet, assert_gives, load, seasoned

SMALL = QUARTER | {"size": 32}


class WithFeatureArguments(nn.Module):
    """With the signature of OpenOOD's networks."""

    def __init__(self):
        super().__init__()
        self.body, self.fc = ResNet(), nn.Linear(32, 5)

    def forward(self, x, return_feature=False, return_feature_list=False):
        feature = self.body(x)
        return (self.fc(feature), feature) if return_feature else self.fc(feature)


class WithoutForward(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = ResNet(head=nn.Linear(32, 5))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=5)

    def training_step(self, batch):
        self.loss = self.model(batch).square().mean()
        return self.loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class WithForward(WithoutForward):
    def forward(self, x):
        return self.model(x)


def fitted():
    module = WithForward()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(max_steps=1, accelerator="cpu", **quiet).fit(module, DataLoader(torch.rand(2, 3, 8, 8), 2))
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.resnet18(num_classes=5),
        lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
        lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 16, num_classes=5, representation_size=12),
        lambda: timm.create_model("test_convnext", num_classes=5),
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=2, num_classes=5),
        WithFeatureArguments,
        lambda: nn.Sequential(nn.DataParallel(WithFeatureArguments())),
        fitted,
    ],
)
def test_a_module_gives_its_own_logits_and_stays_as_it_was(build):
    theirs = seasoned(build()).train()
    for layer in theirs.modules():
        if isinstance(layer, nn.Linear):  # some start at zero
            layer.reset_parameters()
    before = {key: value.clone() for key, value in theirs.state_dict().items()}
    model = ltood.load_classifier(theirs, preprocessing=SMALL)
    assert all(part.training for part in theirs.modules())
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)
    assert_gives(model, theirs.eval())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_module_of_another_precision_is_run_in_float32(dtype):
    theirs = seasoned(WithFeatureArguments()).to(dtype)
    model = ltood.load_classifier(theirs, preprocessing=SMALL)
    assert theirs.fc.weight.dtype == dtype
    assert_gives(model, theirs.float())


def test_a_compiled_module_is_unwrapped():
    theirs = seasoned(WithFeatureArguments())
    model = ltood.load_classifier(torch.compile(nn.DataParallel(theirs), backend="eager"), preprocessing=SMALL)
    assert_gives(model, theirs)
    assert model.provenance.method == "WithFeatureArguments"


def test_modules_that_cannot_be_run_are_told_why():
    with pytest.raises(ltood.InputError, match=r'"forward".*such as its `model`'):
        ltood.load_classifier(WithoutForward(), preprocessing=SMALL)
    with pytest.raises(ltood.InputError, match="TorchScript"):
        ltood.load_classifier(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), preprocessing=SMALL)


@pytest.mark.parametrize(("name", "size", "width"), [("googlenet", 32, 1024), ("inception_v3", 80, 2048)])
def test_the_inceptions_train_all_their_weights(name, size, width):
    model = Classifier.build(Architecture(f"torchvision/{name}", 3), ltood.Preprocessing(size)).train()
    output = model(torch.rand(2, 3, size, size))
    output.logits.sum().backward()
    assert output.features.shape == (2, width) and all(weight.grad is not None for weight in model.parameters())


def test_googlenets_stock_weights_get_the_input_that_torchvision_gives_them(tmp_path):
    theirs = seasoned(torchvision.models.googlenet(num_classes=5, transform_input=True, init_weights=False))
    for module in theirs.modules():  # so that the image still shows in the logits
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    model = load(tmp_path, theirs.state_dict(), backbone="torchvision/googlenet", preprocessing={"size": 32})
    images = torch.rand(2, 3, 32, 32)
    expected = theirs(torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(images))
    torch.testing.assert_close(model(images).logits, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())

    save_classifier(model, tmp_path / "model.ckpt")
    content = torch.load(tmp_path / "model.ckpt")
    content["state_dict"] |= theirs.aux1.state_dict(prefix=f"{PREFIX}backbone.aux1.")  # as release 0.2.0 stored it
    torch.testing.assert_close(load(tmp_path, content)(images).logits, model(images).logits)
