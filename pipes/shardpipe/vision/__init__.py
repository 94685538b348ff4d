"""Transforms of images and clips for `Pipe.apply`, with torchvision's names and distributions.

>>> import torch, shardpipe as sp
>>> from shardpipe.vision import Normalize, RandomResizedCrop
>>> images = sp.from_arrays(torch.zeros(4, 48, 64, 3, dtype=torch.uint8))
>>> images.apply(RandomResizedCrop(32), Normalize([0.5] * 3, [0.25] * 3))[0].shape
torch.Size([3, 32, 32])
"""

from shardpipe.vision.choices import ByColumn, RandomChoice
from shardpipe.vision.colour import ColorJitter, Normalize, RandomErasing
from shardpipe.vision.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from shardpipe.vision.mixing import CutMix, MixUp

__all__ = [
    "ByColumn",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "MixUp",
    "Normalize",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
