"""Laying images out by channel, and changing their colours."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.kernels.compiling import kernel

_CONTRAST, _HUE = 1, 3  # brightness is step 0, and saturation 2
_ZERO, _HALF, _ONE, _TWO, _THREE, _FOUR, _SIX, _WHITE = map(
    np.float32, [0, 0.5, 1, 2, 3, 4, 6, 255]
)
_RED, _GREEN, _BLUE, _TINY = map(np.float32, [0.2989, 0.587, 0.114, 1e-12])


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
def normalise(pixels: NDArray[np.uint8], line: NDArray[Any], planes: NDArray[Any]) -> None:
    """`planes[i, c, p] = pixels[i, p, c] * line[0, c] + line[1, c]`, in contiguous float32."""
    count, area, channels = pixels.shape
    for image in range(count):
        flat = pixels[image].reshape(-1)
        for channel in range(channels):
            factor, shift = line[0, channel], line[1, channel]
            plane, values = planes[image, channel], flat[channel:]
            for pixel in range(area):  # a constant step lets the compiler take many at once
                value = values[3 * pixel] if channels == 3 else values[channels * pixel]
                plane[pixel] = np.float32(value) * factor + shift


@kernel
def jitter(
    pixels: NDArray[np.uint8],
    steps: NDArray[np.int64],
    factors: NDArray[np.float32],
    results: NDArray[np.uint8],
) -> None:
    """Each of the contiguous RGB (frames, area * 3) `pixels` takes these steps in turn.

    It is `ColorJitter`, whose many passes in torch would cost more than decoding the image.
    """

    def grey(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
        return np.floor(red * _RED + green * _GREEN + blue * _BLUE)  # type: ignore[no-any-return]

    def level(value: np.float32) -> np.float32:
        return np.floor(min(max(value, _ZERO), _WHITE))  # type: ignore[no-any-return]

    def lack(hue: np.float32) -> np.float32:
        away = hue - _SIX * np.floor(hue / _SIX)
        return min(max(abs(away - _THREE) - _ONE, _ZERO), _ONE)

    area = pixels.shape[1] // 3
    reds, greens, blues = np.empty(area, "f4"), np.empty(area, "f4"), np.empty(area, "f4")
    for frame in range(len(pixels)):
        given, result = pixels[frame], results[frame]
        for i in range(area):
            reds[i], greens[i], blues[i] = given[3 * i], given[3 * i + 1], given[3 * i + 2]
        for step in steps:
            factor, total = factors[step], 0
            if step == _HUE:
                for i in range(area):
                    red, green, blue = reds[i], greens[i], blues[i]
                    value = max(red, green, blue)
                    chroma = value - min(red, green, blue)
                    hue = (
                        blue - red + chroma * _TWO
                        if value == green
                        else red - green + chroma * _FOUR
                    )
                    hue = np.divide(green - blue if value == red else hue, max(chroma, _TINY))
                    hue, top = hue + factor * _SIX + _THREE, value + _HALF
                    reds[i] = np.floor(top - chroma * lack(hue))
                    greens[i] = np.floor(top - chroma * lack(hue - _TWO))
                    blues[i] = np.floor(top - chroma * lack(hue - _FOUR))
                continue
            if step == _CONTRAST:
                for i in range(area):
                    total += int(grey(reds[i], greens[i], blues[i]))
            # The other three blend each pixel with black, with the mean grey or with its own.
            mean, own = np.float32(total / area), _ONE if step > _CONTRAST else _ZERO
            for i in range(area):
                other = (mean + own * grey(reds[i], greens[i], blues[i])) * (_ONE - factor)
                reds[i] = level(reds[i] * factor + other)
                greens[i] = level(greens[i] * factor + other)
                blues[i] = level(blues[i] * factor + other)
        for i in range(area):
            result[3 * i] = np.int32(reds[i])
            result[3 * i + 1] = np.int32(greens[i])
            result[3 * i + 2] = np.int32(blues[i])
