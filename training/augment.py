"""Random changes that leave a sample's class alone."""

import torch
from torch.nn import functional


def warp_images(images: torch.Tensor) -> torch.Tensor:
    """Turn, scale, shear and shift each image a little."""
    count = len(images)
    spread = torch.tensor([[0.15, 0.2, 0.12], [0.2, 0.15, 0.12]])
    matrices = torch.eye(2, 3) + spread * (2 * torch.rand(count, 2, 3) - 1)
    grid = functional.affine_grid(matrices.to(images.device), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
