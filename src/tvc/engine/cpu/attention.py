"""Paged attention for prefill and decoding alike.

keys   [kv_heads, pages, head_dim, 16]: transposed, so that a page's 16 scores are one vector.
values [kv_heads, pages, 16, head_dim rounded up to 16].
A row is one query head of one token; the rows that share a KV head are multiplied together.
"""

import numpy as np
from numba import prange

from tvc.engine.cpu.activations import softmax
from tvc.engine.cpu.simd import LANES, at, kernel
from tvc.engine.cpu.tiles import TILES, tile_product

TILE_ROWS = TILES[np.float32].rows
# Rows that take a page together, while it is in L1.
BLOCK_ROWS = 4 * TILE_ROWS


@kernel()
def rotate_and_store(
    qkv: np.ndarray, cos: np.ndarray, sin: np.ndarray, slots: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> None:
    """qkv is [T, heads + 2 * kv_heads, head_dim]."""
    tokens, all_heads, head_dim = qkv.shape
    kv_heads, half = len(keys), head_dim // 2
    heads = all_heads - 2 * kv_heads
    for token in range(tokens):
        for head in range(heads + kv_heads):
            low, high = qkv[token, head, :half], qkv[token, head, half:]
            for pair in range(half):
                a, b = low[pair], high[pair]
                low[pair] = a * cos[token, pair] - b * sin[token, pair]
                high[pair] = b * cos[token, pair] + a * sin[token, pair]
        page, offset = slots[token] // LANES, slots[token] % LANES
        for head in range(kv_heads):
            for feature in range(head_dim):
                keys[head, page, feature, offset] = qkv[token, heads + head, feature]
                values[head, page, offset, feature] = qkv[token, heads + kv_heads + head, feature]


@kernel()
def _attend_block(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    page_table: np.ndarray,
    block: np.ndarray,
    kv_head: int,
    out: np.ndarray,
) -> None:
    sequence, first_token, cached, first_row, rows = block[0], block[1], block[2], block[3], block[4]
    head_dim, value_width = qkv.shape[2], values.shape[3]
    group = out.shape[1] // len(keys)
    length = cached + (first_row + rows - 1) // group + 1
    pages = -(-length // LANES)

    queries = np.empty((rows, head_dim), np.float32)
    for row in range(rows):
        token, head = first_token + (first_row + row) // group, kv_head * group + (first_row + row) % group
        for feature in range(head_dim):
            queries[row, feature] = qkv[token, head, feature]

    scores = np.empty((rows, pages * LANES), np.float32)
    for index in range(pages):
        page, upcoming = page_table[sequence, index], page_table[sequence, min(index + 1, pages - 1)]
        for row in range(0, rows, TILE_ROWS):
            tile_product(
                (at(scores, (row, index * LANES)), pages * LANES),
                (at(queries, (row, 0)), head_dim),
                (at(keys, (kv_head, page, 0, 0)), LANES),
                (min(TILE_ROWS, rows - row), head_dim),
                False,
                (at(keys, (kv_head, upcoming, 0, 0)), LANES),
            )

    totals = np.empty(rows, np.float32)
    for row in range(rows):
        totals[row] = softmax(
            scores, row, cached + (first_row + row) // group + 1, pages * LANES, head_dim**-0.5, scores
        )

    mixed = np.empty((rows, value_width), np.float32)
    for index in range(pages):
        page, upcoming = page_table[sequence, index], page_table[sequence, min(index + 1, pages - 1)]
        for row in range(0, rows, TILE_ROWS):
            for feature in range(0, value_width, LANES):
                tile_product(
                    (at(mixed, (row, feature)), value_width),
                    (at(scores, (row, index * LANES)), pages * LANES),
                    (at(values, (kv_head, page, 0, feature)), value_width),
                    (min(TILE_ROWS, rows - row), min(LANES, length - index * LANES)),
                    index > 0,
                    (at(values, (kv_head, upcoming, 0, feature * LANES)), LANES),
                )

    for row in range(rows):
        token, head = first_token + (first_row + row) // group, kv_head * group + (first_row + row) % group
        for feature in range(head_dim):
            out[token, head, feature] = mixed[row, feature] / totals[row]


@kernel(parallel=True)
def attend(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    page_table: np.ndarray,
    blocks: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    """Each of `blocks` is (sequence, its first token in the batch, its tokens cached before, first row, rows)."""
    for thread in prange(threads):
        for item in range(np.intp(thread), len(keys) * len(blocks), threads):
            _attend_block(qkv, keys, values, page_table, blocks[item % len(blocks)], item // len(blocks), out)
