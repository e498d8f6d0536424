"""What ltood and the authors' code are both given."""

import zlib

import numpy as np
import torch

import ltood
from ltood import methods
from ltood.data.images import ImageSet, Pixels

TRAINED = {
    "pascl": methods.PASCL,
    "eat": methods.EAT,
    "cocl": methods.COCL,
    "adaptod": methods.AdaptOD,
    "patt": methods.PATT,
}
NETWORK = {"backbone": "narrow", "backbone_args": {"widths": [8, 16]}, "image_size": 16}
COUNTS = [20, 2, 9, 3, 6]
LABELS = torch.tensor([0, 2, 0, 4, 0, 1, 2, 0])  # class 3 is not in the batch
KEPT = 0.7  # of an image that is mixed with the one before it


def digits():
    sets = {"train": "digits:train", "test": "digits:test", "ood": {"other": "digits:ood"}, "aux": "photos:aux"}
    return ltood.LongTailData(**sets, imbalance=20, batch_size=32)


def seeded(name, *shape):
    return torch.tensor(np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)).float()


def with_seeded_heads(kind):
    """A method for classes of `COUNTS`, in which every parameter is `seeded` by its name."""
    noises = np.random.default_rng(0).integers(256, size=(2, sum(COUNTS), 16, 16), dtype=np.uint8)
    train, test = (ImageSet.whole(Pixels("noise", a), np.repeat(range(5), COUNTS)) for a in noises)
    method = kind(**NETWORK)
    method.prepare(ltood.LongTailData(train=train, test=test, batch_size=4))
    for name, parameter in method.named_parameters():
        parameter.data = seeded(name, *parameter.shape) / 2
    return method
