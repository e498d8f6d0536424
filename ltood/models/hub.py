"""Models in Hugging Face's layout, on the Hub or in a folder: timm's and transformers'. Remote code is never run."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ltood.data.preprocessing import Preprocessing
from ltood.errors import InputError, require

Config = dict[str, Any]


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def read_config(source: str) -> Config:
    """Read the config.json of a folder, or of a model on the Hub."""
    file = Path(source, "config.json")
    if not Path(source).is_dir():
        from huggingface_hub import hf_hub_download

        require(is_hub_name(source), f"{source} is no folder")
        try:
            file = Path(hf_hub_download(source, "config.json"))
        except Exception as error:  # the Hub's client raises many kinds
            raise InputError(
                f"'{source}' is no file or folder here, and the Hugging Face Hub gave no model of that name "
                f"({type(error).__name__}). Check the name and the connection; a private model needs HF_TOKEN."
            ) from error
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from error
    require(isinstance(config, dict), f"{file} does not describe a model")
    return config


def is_timms(config: Config) -> bool:
    return {"architecture", "pretrained_cfg"} <= config.keys()


def is_transformers(config: Config) -> bool:
    return "model_type" in config and not is_timms(config)


def class_names(config: Config) -> list[str] | None:
    """Return the names of a model's outputs, unless they are the library's stand-ins."""
    labels = config.get("label_names") or config.get("id2label")
    if isinstance(labels, dict):
        numbered = {str(key): name for key, name in labels.items()}
        labels = [numbered.get(str(index)) for index in range(len(numbered))]
    if not labels or None in labels or all(name == f"LABEL_{index}" for index, name in enumerate(labels)):
        return None
    return [str(name) for name in labels]


@contextmanager
def _transformers(action: str) -> Iterator[ModuleType]:
    """Import the library, keep it quiet, and turn its errors into ours."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("This model needs the transformers library: pip install 'ltood[transformers]'") from error
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # transformers and the Hub's client raise many kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers cannot {action}: {cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _inert(config: Config) -> Config:
    """Return a config without the entries through which transformers would fetch code, kernels or other models."""
    active = r"_.*|auto_map|.*_implementation|backbone|use_\w+_backbone|quantization_config|(torch_)?dtype"
    kept = {key: value for key, value in config.items() if not re.fullmatch(active, str(key))}
    return {key: _inert(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _load(kind: str, config: Config, source: str | None) -> tuple[nn.Module, set[str]]:
    """Build a model of an Auto class with the weights of `source`, if any, and return it with the missing keys."""
    with _transformers(f"load {source or config['model_type']}") as transformers:
        require(
            config["model_type"] in transformers.CONFIG_MAPPING and not config["model_type"].startswith("timm"),
            f"transformers {transformers.__version__} has no model type '{config['model_type']}', and ltood never "
            "runs a model's remote code. Build the model in a file of your own, and give --network FILE:NAME.",
        )
        require("quantization_config" not in config, "it is a quantised model; give the full-precision one")
        auto = getattr(transformers, kind)
        settings = transformers.AutoConfig.for_model(**_inert(config))
        if source is None:
            return auto.from_config(settings, trust_remote_code=False, dtype=torch.float32), set()
        model, report = auto.from_pretrained(
            source, config=settings, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        return model, {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}


class _Wrapper(nn.Module):
    """A transformers model as a module of one tensor, at any image size that the model can be fitted to."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.model = model
        is_resized = getattr(model.config, "image_size", size) != size
        can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if is_resized and can_resize else {}

    def run(self, x: Tensor) -> Any:
        return self.model(pixel_values=x, return_dict=True, **self.options)


class _Logits(_Wrapper):
    def forward(self, x: Tensor) -> Tensor:
        return self.run(x).logits


class _Features(_Wrapper):
    """The model's pooled output; without one, its class token, or else the mean over positions."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__(model, size)
        self.has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())

    def forward(self, x: Tensor) -> Tensor:
        output = self.run(x)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


def whole_classifier(config: Config, size: int, source: str | None = None) -> nn.Module:
    """Build a module from normalised images to logits."""
    model, missing = _load("AutoModelForImageClassification", config, source)
    require(
        not missing,
        f"it is no trained image classifier: {len(missing)} weights are missing ({'; '.join(sorted(missing)[:3])}). "
        f"To use it as a backbone: ltood train --config frozen --model.backbone {source}",
    )
    return _Logits(model, size)


def backbone(config: Config, size: int, source: str | None = None) -> nn.Module:
    """Build a module from normalised images to features (N, d). Of an image and text model, take the image half."""
    model, missing = _load("AutoModel", config, source)
    model = getattr(model, "vision_model", model)
    if hasattr(getattr(model, "pooler", None), "dense"):  # ViT's extra layer, which classifiers neither use nor store
        model.pooler = None
    missing = {key for key in missing if not re.search("pooler|mask_token", key)}
    require(not missing, f"{source}: {len(missing)} weights are missing ({'; '.join(sorted(missing)[:3])})")
    for name, parameter in model.named_parameters():
        if name.endswith("mask_token"):  # only pretraining uses it, and DDP would wait for its gradient
            parameter.requires_grad_(False)
    return _Features(model, size).train()


def preprocessing(source: str) -> Preprocessing:
    """Return what a transformers model's image processor does, checked against the processor itself."""
    with _transformers(f"load the image processor (preprocessor_config.json) of {source}") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        ours = _translate(processor)
        patches = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
        probe = Image.fromarray(patches).resize((480, 360), Image.Resampling.BICUBIC)
        theirs = processor(probe, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    pixels = (theirs * ours.std + ours.mean) * 255
    require(
        pixels.shape == (ours.size, ours.size, 3) and np.abs(pixels - ours.crop(probe)).mean() < 2,
        f"The {type(processor).__name__} of {source} does more than resize, crop and normalise. Wrap the model and "
        "those steps in a module of your own, and pass it to load_classifier or --network.",
    )
    return ours


def _translate(processor: Any) -> Preprocessing:
    shorter = processor.size.get("shortest_edge")
    resize = size = shorter or processor.size["height"]
    squash = shorter is None
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"]
    if crop_share := getattr(processor, "crop_pct", None):
        if type(processor).__name__.startswith("ConvNext") and size >= 384:
            squash = True
        else:
            resize = int(resize / crop_share)
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (tuple(np.broadcast_to(values, 3) / scale) for values in (mean, std))
    return Preprocessing(size, resize, mean, std, Image.Resampling(processor.resample).name, squash, round_down=True)
