"""Laying out images by channel, where torch's own copy would move one byte at a time.

One move takes a whole pixel to a word of its own. From there on, torch's loops are vectorized.
"""

import sys

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core import buffers

_LEAST_BYTES = 2**18  # below this the extra calls cost more than they save
_MASKS = torch.tensor([[0xFF], [0xFF00], [0xFF0000]], dtype=torch.int32, device="cpu")
SCALES = (_MASKS // 0xFF).float()  # (3, 1)


def by_pixel(images: Tensor) -> bool:
    """Whether these are many bytes, of shape (images, 3, ...) but stored with the 3 last."""
    bytewise = images.dtype == torch.uint8 and images.is_cpu and sys.byteorder == "little"
    if not (bytewise and images.nbytes >= _LEAST_BYTES and images.shape[1:2] == (3,)):
        return False
    return images.movedim(1, -1).is_contiguous() and not images.is_contiguous()


def contiguous(samples: Tensor) -> Tensor:
    """As `samples.contiguous()`."""
    if not by_pixel(samples):
        return samples.contiguous()
    words, result = _words(samples), torch.from_numpy(buffers.empty(samples.shape, np.uint8))
    for at, plane in enumerate(result.unbind(1)):  # narrowing keeps a word's first byte
        plane.copy_(torch.from_numpy(np.ndarray(plane.shape, np.int32, words, at)))
    return result


def widened(images: Tensor, result: Tensor) -> Tensor:
    """Fill a contiguous float32 `result` with images `by_pixel`, each channel times its scale."""
    count, planes = images.shape[0], result.flatten(2)
    words = torch.from_numpy(_words(images)[:-1].reshape(count, 1, -1))
    planes.copy_(torch.bitwise_and(words, _MASKS, out=planes.view(torch.int32)))
    return result


def _words(images: Tensor) -> NDArray[np.int32]:
    """A word that starts with each pixel, and one to spare."""
    stored = np.moveaxis(images.numpy(), 1, -1).reshape(-1)
    words = buffers.empty((len(stored) // 3 + 1,), np.int32)
    runs = (len(stored) - 1) // 12  # of four pixels, with a byte after them
    for at in range(4):  # torch's strides are whole words
        pixels = torch.from_numpy(np.ndarray(runs, np.int32, stored, 3 * at, (12,)))
        torch.from_numpy(words[at : 4 * runs : 4]).copy_(pixels)
    words[4 * runs : -1].view(np.uint8).reshape(-1, 4)[:, :3] = stored[12 * runs :].reshape(-1, 3)
    return words
