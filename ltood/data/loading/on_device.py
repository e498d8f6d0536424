"""Large images, kept downscaled in a device's memory and cropped there."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.data.images import ImageSet
from ltood.data.loading.streaming import downscaled, in_workers, random_box, resized
from ltood.runtime.progress import progress

CHUNK = 64  # images that a worker decodes at a time


def canvas_side(side: int) -> int:
    """Return the side of the square that each image is stretched to. A picture of 4 : 3 loses no detail in it."""
    return round(side * 4 / 3)


class DeviceImages:
    """A set's images as uint8 squares on a device, with the shapes that they had before they were stretched."""

    def __init__(self, images: ImageSet, side: int, device: torch.device | str, workers: int) -> None:
        square = canvas_side(side)

        def read(start: int) -> tuple[Tensor, Tensor]:
            pictures = [downscaled(images, index, side) for index in range(len(images))[start : start + CHUNK]]
            shapes = torch.tensor([picture.shape[:2] for picture in pictures])
            return torch.stack([resized(picture, square, square) for picture in pictures]), shapes

        self.pixels = torch.empty(len(images), square, square, 3, dtype=torch.uint8, device=device)
        self.shapes = np.empty((len(images), 2), dtype=np.int64)
        starts = range(0, len(images), CHUNK)
        chunks = progress(in_workers(read, starts, workers, pin=False), f"Loading {images}", total=len(starts))
        for start, (pixels, shapes) in zip(starts, chunks, strict=True):
            self.pixels[start : start + CHUNK].copy_(pixels)
            self.shapes[start : start + CHUNK] = shapes.numpy()

    def crops(
        self, indices: np.ndarray, size: int, min_area: float, views: int, rng: np.random.Generator
    ) -> list[Tensor]:
        """Return views, uint8 (N, 3, size, size), of the boxes that streaming would cut with this generator."""
        shapes, device = self.shapes[indices], self.pixels.device
        boxes = np.array([[random_box(h, w, min_area, rng) for _ in range(views)] for h, w in shapes.tolist()])
        corners, extents = boxes[..., :2] / shapes[:, None], boxes[..., 2:] / shapes[:, None]
        centres = (np.arange(size) + 0.5) / size
        # (N, views, 2, size): where each row and each column of a view lies in its image, from -1 to 1
        places = torch.from_numpy(2 * (corners[..., None] + extents[..., None] * centres) - 1).float()
        places = places.to(device, non_blocking=True)
        images = self.pixels[torch.from_numpy(indices).to(device, non_blocking=True)].permute(0, 3, 1, 2).float()
        found = []
        for rows, columns in places.permute(1, 2, 0, 3):
            grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
            view = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
            found.append(view.round_().to(torch.uint8))
        return found
