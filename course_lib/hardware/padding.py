"""Sizes rounded up, so that a GPU meets few shapes.

Apple's MPS compiles and keeps a graph for each shape (pytorch#181213). On any GPU, the rows that
are added cost less than they would on a CPU, where nothing is padded.
"""

import torch
from torch import Tensor

SMALLEST, LARGEST_STEP = 8, 512
UNPADDED = ("cpu",)


def pads(device: torch.device) -> bool:
    return device.type not in UNPADDED


def rounded_up(size: int, device: torch.device) -> int:
    """To a power of two, and past 512 to a multiple of that."""
    if not pads(device):
        return size
    step = min(max(SMALLEST, 1 << (size - 1).bit_length()), LARGEST_STEP)
    return -(-size // step) * step


def padded(indices: Tensor, device: torch.device) -> Tensor:
    """Repeats the last item until the length is a round number."""
    extra = rounded_up(len(indices), device) - len(indices)
    return torch.cat([indices, indices[-1:].expand(extra)]) if extra else indices
