"""Pillow's Lanczos resampling to the bit, several times faster. Idefics3 takes every image through 2,048 pixels."""

import numpy as np
from numba import njit

_BITS = 22  # of a weight's fraction
_STRIP_ROWS = 128


def is_pillows_order(planes: np.ndarray, height: int, width: int) -> bool:
    """Each pass rounds. Where mostly the height shrinks, the order of Pillow's passes depends on its version."""
    return planes.shape[1] - height <= max(0, 2 * (planes.shape[2] - width))


def resize(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """uint8 [channels, H, W] -> [channels, height, width]. Rows first, then columns."""
    planes = np.ascontiguousarray(planes)
    planes = planes if planes.shape[2] == width else _resize_rows(planes, width)
    return planes if planes.shape[1] == height else _resize_columns(planes, height)


@njit(cache=True, nogil=True)
def _taps(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, (the first old one and how many; their weights)."""
    scale = before / after
    stretch = max(scale, 1.0)
    spans, taps = np.empty((after, 2), np.int64), np.zeros((after, 2 * int(np.ceil(3 * stretch)) + 1), np.int32)
    weights = np.empty(taps.shape[1])
    for pixel in range(after):
        centre, total = (pixel + 0.5) * scale, 0.0
        first = max(int(centre - 3 * stretch + 0.5), 0)
        spans[pixel] = first, min(int(centre + 3 * stretch + 0.5), before) - first
        for tap in range(spans[pixel, 1]):
            x = (tap + first - centre + 0.5) * (1 / stretch)
            weights[tap] = np.sinc(x) * np.sinc(x / 3) if -3 <= x < 3 else 0.0
            total += weights[tap]
        for tap in range(spans[pixel, 1]):
            taps[pixel, tap] = int(weights[tap] / total * (1 << _BITS) + np.copysign(0.5, weights[tap]))
    return spans, taps


@njit(cache=True, nogil=True)
def _mix_rows(rows: np.ndarray, spans: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    sums = np.empty(rows.shape[1], np.int32)
    for index in range(len(out)):
        sums[:] = 1 << (_BITS - 1)
        for tap in range(spans[index, 1]):
            row, weight = rows[spans[index, 0] + tap], taps[index, tap]
            for column in range(len(sums)):
                sums[column] += row[column] * weight
        target = out[index]
        for column in range(len(sums)):
            target[column] = min(max(sums[column] >> _BITS, 0), 255)


@njit(cache=True, nogil=True)
def _resize_columns(planes: np.ndarray, height: int) -> np.ndarray:
    (spans, taps), out = _taps(planes.shape[1], height), np.empty((len(planes), height, planes.shape[2]), np.uint8)
    for channel in range(len(planes)):
        _mix_rows(planes[channel], spans, taps, out[channel])
    return out


@njit(cache=True, nogil=True)
def _resize_rows(planes: np.ndarray, width: int) -> np.ndarray:
    """A strip of rows is turned on its side, so that the same loop runs along memory."""
    rows = planes.reshape(-1, planes.shape[2])
    (spans, taps), out = _taps(rows.shape[1], width), np.empty((len(rows), width), np.uint8)
    turned, mixed = np.zeros((rows.shape[1], _STRIP_ROWS), np.uint8), np.empty((width, _STRIP_ROWS), np.uint8)
    for start in range(0, len(rows), _STRIP_ROWS):
        count = min(_STRIP_ROWS, len(rows) - start)
        _transpose(rows[start : start + count], turned, count, len(turned))
        _mix_rows(turned, spans, taps, mixed)
        _transpose(mixed, out[start : start + count], width, count)
    return out.reshape(len(planes), -1, width)


@njit(cache=True, nogil=True)
def _transpose(source: np.ndarray, target: np.ndarray, rows: int, columns: int) -> None:
    """Eight rows at a time, since more can fall on the same lines of the cache."""
    for first in range(0, rows - 7, 8):
        for column in range(columns):
            for row in range(8):
                target[np.uintp(column), np.uintp(first + row)] = source[np.uintp(first + row), np.uintp(column)]
    for row in range(rows - rows % 8, rows):
        target[:columns, row] = source[row, :columns]
