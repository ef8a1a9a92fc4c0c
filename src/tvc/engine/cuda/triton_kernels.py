"""Triton kernels of the decoder.

qkv [T, heads + 2 * kv_heads, head_dim]; keys and values [kv_heads, slots, head_dim].
Names in capitals are fixed at compile time. `*_BLOCK` is a size rounded up to a power of two.
"""

# Triton reads annotations as its own types, so pointers carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def rms_norm(x, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.load(x + start + columns, inside, other=0.0).to(tl.float32)
    scales = tl.load(weight + columns, inside).to(tl.float32)
    tl.store(out + start + columns, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * scales, inside)


@triton.jit
def silu_gate(fused, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """out[T, WIDTH] = silu(gate) * up, from fused[T, 2 * WIDTH]."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(fused + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(fused + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def rotate_and_store(
    qkv,
    cos,
    sin,
    slots,
    keys,
    values,
    head_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
):
    """One program a token and KV head: its queries and its key turn in place; key and value go to the cache."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    half: tl.constexpr = HEAD_DIM // 2
    group: tl.constexpr = HEADS // KV_HEADS
    rows, pairs = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, DIM_BLOCK // 2)[None, :]
    is_key = (rows == group) & (pairs < half)
    inside = (rows <= group) & (pairs < half)
    heads = tl.where(rows == group, HEADS + kv_head, kv_head * group + rows)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + pairs
    low, high = tl.load(source, inside).to(tl.float32), tl.load(source + half, inside).to(tl.float32)
    value = source + KV_HEADS * HEAD_DIM
    value_low, value_high = tl.load(value, is_key), tl.load(value + half, is_key)
    cosine, sine = tl.load(cos + token * half + pairs, pairs < half), tl.load(sin + token * half + pairs, pairs < half)
    target = kv_head * head_stride + tl.load(slots + token) * HEAD_DIM + pairs + 0 * rows
    turned_low, turned_high = low * cosine - high * sine, high * cosine + low * sine
    tl.store(source, turned_low, inside)
    tl.store(source + half, turned_high, inside)
    tl.store(keys + target, turned_low, is_key)
    tl.store(keys + target + half, turned_high, is_key)
    tl.store(values + target, value_low, is_key)
    tl.store(values + target + half, value_high, is_key)


@triton.jit
def _attend(
    queries,
    horizons,
    keys,
    values,
    pages,
    start,
    stop,
    HEAD_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    """(mixed values, log2 of the weights' sum) over one head's keys from `start` to `stop`, each row to its horizon."""
    scale: tl.constexpr = 1.4426950408889634 * HEAD_DIM**-0.5  # in powers of two
    dims = tl.arange(0, queries.shape[1])
    peak = tl.full([queries.shape[0]], -float("inf"), tl.float32)
    total = tl.zeros([queries.shape[0]], tl.float32)
    mixed = tl.zeros(queries.shape, tl.float32)
    for first in range(start, stop, KEY_BLOCK):
        tokens = first + tl.arange(0, KEY_BLOCK)
        page = tl.load(pages + tokens // PAGE, tokens < stop, other=0).to(tl.int64)
        offsets = (page * PAGE + tokens % PAGE)[:, None] * HEAD_DIM + dims[None, :]
        cached = (tokens < stop)[:, None] & (dims < HEAD_DIM)[None, :]
        key_tile = tl.load(keys + offsets, cached, other=0.0)
        value_tile = tl.load(values + offsets, cached, other=0.0)
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
        scores = tl.where(tokens[None, :] < horizons, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value_tile.dtype), value_tile, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak
    total = tl.maximum(total, 1.0)  # changes only an empty share, whose peak of -inf gives it no weight
    return mixed / total[:, None], peak + tl.log2(total)


@triton.jit(do_not_specialize=["table_stride"])
def attend_tile(
    qkv,
    keys,
    values,
    head_stride,
    page_table,
    table_stride,
    tiles,
    out,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Prefill. One program a KV head and tile: (sequence, first row in qkv, index of that token, tokens)."""
    tile, kv_head = tiles + 4 * (tl.program_id(0) // KV_HEADS), (tl.program_id(0) % KV_HEADS).to(tl.int64)
    sequence, first_row, start, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    group: tl.constexpr = HEADS // KV_HEADS
    rows, dims = tl.arange(0, ROW_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    tokens, heads = first_row.to(tl.int64) + rows // group, kv_head * group + rows % group
    real = (rows // group < count) & (dims < HEAD_DIM)
    queries = tl.load(qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims, real, other=0.0)
    own, pages = kv_head * head_stride, page_table + sequence * table_stride
    mixed, _ = _attend(
        queries, start + rows // group + 1, keys + own, values + own, pages, 0, start + count, HEAD_DIM, KEY_BLOCK, PAGE
    )
    tl.store(out + (tokens * HEADS + heads) * HEAD_DIM + dims, mixed, real)


@triton.jit(do_not_specialize=["table_stride"])
def attend_split(
    qkv,
    keys,
    values,
    head_stride,
    page_table,
    table_stride,
    lengths,
    partials,
    log_sums,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Decoding. One program a share of the length, KV head and sequence. The head's queries are one padded tile."""
    split, kv_head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    group: tl.constexpr = HEADS // KV_HEADS
    rows, dims, splits = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)[None, :], tl.num_programs(0)
    heads, real = kv_head * group + rows, (rows < group)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(qkv + (sequence * (HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_DIM + dims, real, other=0.0)
    length = tl.load(lengths + sequence)
    share = tl.cdiv(tl.cdiv(length, splits), PAGE) * PAGE
    start, stop = split * share, tl.minimum((split + 1) * share, length)
    own, pages = kv_head * head_stride, page_table + sequence * table_stride
    mixed, log_sum = _attend(queries, stop, keys + own, values + own, pages, start, stop, HEAD_DIM, KEY_BLOCK, PAGE)
    entries = (sequence * HEADS + heads) * splits + split
    tl.store(partials + entries[:, None] * HEAD_DIM + dims, mixed, real)
    tl.store(log_sums + entries, log_sum, rows < group)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials,
    log_sums,
    out,
    splits,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
):
    """One program a sequence and head. Padding, which has no keys, gives zeros."""
    row, each, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    entries, real = row * splits + each, (each < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    logs = tl.load(log_sums + entries, each < splits, other=-float("inf"))
    shares = tl.load(partials + entries[:, None] * HEAD_DIM + dims[None, :], real, other=0.0)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), -1e30))
    merged = tl.sum(shares * weights[:, None], 0) / tl.maximum(tl.sum(weights, 0), 1.0)
    tl.store(out + row * HEAD_DIM + dims, merged, dims < HEAD_DIM)
