"""Transforms of collated batches, which mix each image with the one before it."""

from __future__ import annotations

import math
from dataclasses import field

import numpy as np
import torch
from torch import Tensor

from shardpipe.core import buffers
from shardpipe.core.block import Ints
from shardpipe.core.node import stage
from shardpipe.vision.arguments import Checked
from shardpipe.vision.arrays import channels_last, find_layout


@stage
class Mixing(Checked):
    """Takes the columns of images and of labels. Classes become float32 shares of each class."""

    alpha: float = field(default=1.0, kw_only=True)
    num_classes: int | None = field(default=None, kw_only=True)

    cost, stacked = "device", True

    def __post_init__(self) -> None:
        self._numbers("alpha", 1, low=1e-30)
        if self.num_classes is not None:
            self._integers("num_classes", 1, 1)

    def __call__(self, images: Tensor, labels: Tensor, seeds: Ints) -> tuple[Tensor, Tensor]:
        if images.ndim < 5 or labels.ndim not in (2, 3) or images.shape[1] != labels.shape[1]:
            raise ValueError(
                f"{type(self).__name__} takes a batch of images and a batch of labels, so it goes "
                f"after collate(); got shapes {tuple(images.shape[1:])}, {tuple(labels.shape[1:])}"
            )
        mixed, shares = _empty_like(images), self._to_shares(labels)
        for row, seed in enumerate(seeds.tolist()):
            rng = np.random.default_rng(seed)
            kept = self.mix(images[row], mixed[row], rng.beta(self.alpha, self.alpha), rng)
            shares[row] = shares[row] * kept + shares[row].roll(1, 0) * (1 - kept)
        return mixed, shares

    def mix(self, images: Tensor, out: Tensor, kept: float, rng: np.random.Generator) -> float:
        """Write one mixed batch. Returns the share that each image has in its own result."""
        raise NotImplementedError

    def _to_shares(self, labels: Tensor) -> Tensor:
        if labels.ndim == 3:
            if self.num_classes not in (None, labels.shape[2]):
                raise ValueError(f"labels have {labels.shape[2]} classes, not {self.num_classes}")
            return labels.to(torch.float32, copy=True)
        if self.num_classes is None or labels.is_floating_point():
            raise ValueError("labels must be shares of each class, or integers with num_classes=")
        return torch.nn.functional.one_hot(labels.long(), self.num_classes).float()


def _empty_like(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        return torch.empty_like(tensor)
    memory = torch.from_numpy(buffers.empty((tensor.nbytes,), np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape)


@stage
class MixUp(Mixing):
    """Blends whole images."""

    def mix(self, images: Tensor, out: Tensor, kept: float, rng: np.random.Generator) -> float:
        for own, other in (np.s_[1:], np.s_[:-1]), (np.s_[:1], np.s_[-1:]):
            if images.is_floating_point():
                torch.lerp(images[other], images[own], kept, out=out[own])
            else:
                out[own] = images[other].float().lerp_(images[own].float(), kept).round_()
        return kept


@stage
class CutMix(Mixing):
    """Pastes a box from the other image."""

    def mix(self, images: Tensor, out: Tensor, kept: float, rng: np.random.Generator) -> float:
        layout = find_layout(images.shape[1:], images.is_floating_point())
        images, out = channels_last(images, layout), channels_last(out.copy_(images), layout)
        sides, share = [], 1.0
        for size in images.shape[-3:-1]:
            centre, half = int(rng.integers(size)), int(math.sqrt(1 - kept) / 2 * size)
            sides.append(side := slice(max(centre - half, 0), min(centre + half, size)))
            share *= (side.stop - side.start) / size
        out[..., *sides, :] = images[..., *sides, :].roll(1, 0)
        return 1 - share
