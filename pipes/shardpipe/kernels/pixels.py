"""Laying images out by channel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.kernels.compiling import kernel


@kernel
def look_up(pixels: NDArray[np.uint8], tables: NDArray[Any], planes: NDArray[Any]) -> None:
    """`planes[i, c, p] = tables[c, pixels[i, p, c]]`, for contiguous arrays.

    Any arithmetic on a byte has 256 results, so a table of them is exact however it rounds.
    """
    count, area, channels = pixels.shape
    for image in range(count):
        flat = pixels[image].reshape(-1)
        for channel in range(channels):
            table, plane, values = tables[channel], planes[image, channel], flat[channel:]
            for pixel in range(np.uint64(area)):  # unsigned, so that no index is tested for a sign
                plane[pixel] = table[values[pixel * np.uint64(channels)]]
