"""The normalisations in common use, as (mean, std) on the scale 0 to 1."""

from ltood.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

COMMON: dict[str, Normalisation] = {
    "ImageNet": (IMAGENET_MEAN, IMAGENET_STD),
    "CIFAR-10, std 0.20": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "CIFAR-10, std 0.25": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "CIFAR-100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "-1 to 1": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    "mean 0.5, std 0.25": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    "iNaturalist": ((0.466, 0.471, 0.380), (0.195, 0.194, 0.192)),
    "CLIP": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "CIFAR-10, mean only": ((0.4914, 0.4822, 0.4465), (1.0, 1.0, 1.0)),
    "CIFAR-100, mean only": ((0.5071, 0.4867, 0.4408), (1.0, 1.0, 1.0)),
    "ImageNet, mean only": (IMAGENET_MEAN, (1.0, 1.0, 1.0)),
    "-0.5 to 0.5": ((0.5, 0.5, 0.5), (1.0, 1.0, 1.0)),
}
