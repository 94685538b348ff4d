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


@kernel
def mirror(pixels: NDArray[np.uint8], mirrored: NDArray[np.uint8]) -> None:
    """`mirrored = pixels[:, :, ::-1]`, for contiguous (frames, h, w, c) arrays."""
    width, channels = pixels.shape[2:]
    rows, results = pixels.reshape(-1, width * channels), mirrored.reshape(-1, width * channels)
    for y in range(len(rows)):
        row, result = rows[y], results[y]
        if channels == 3:  # a constant lets the compiler move many pixels at once
            for x in range(width):
                for channel in range(3):
                    result[3 * x + channel] = row[np.uint64(3 * (width - 1 - x) + channel)]
        else:
            for x in range(width):
                for channel in range(channels):
                    result[channels * x + channel] = row[channels * (width - 1 - x) + channel]


@kernel
def normalise(
    pixels: NDArray[np.uint8],
    mirrored: bool,
    line: NDArray[np.float32],
    planes: NDArray[np.float32],
) -> None:
    """`planes[i, c, y, x] = pixels[i, y, x, c] * line[0, c] + line[1, c]`, all contiguous."""
    count, height, width, channels = pixels.shape
    for image in range(count):
        for y in range(height):
            row = pixels[image, y].reshape(-1)
            for channel in range(channels):
                factor, shift = line[0, channel], line[1, channel]
                values, plane = row[channel:], planes[image, channel, y]
                # With a constant step and one direction, the compiler takes many pixels at once.
                if channels == 3 and mirrored:
                    for x in range(width):
                        plane[np.uint64(width - 1 - x)] = np.float32(values[3 * x]) * factor + shift
                elif channels == 3:
                    for x in range(width):
                        plane[x] = np.float32(values[3 * x]) * factor + shift
                else:
                    for x in range(width):
                        value = values[channels * (width - 1 - x if mirrored else x)]
                        plane[x] = np.float32(value) * factor + shift
