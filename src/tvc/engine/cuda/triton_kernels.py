"""Triton kernels of the decode step.

qkv [T, heads + 2 * kv_heads, head_dim]; keys and values [slots, kv_heads, head_dim].
Names in capitals are fixed at compile time. `*_BLOCK` is a size rounded up to a power of two.
"""

# Triton reads annotations as its own types, so pointers carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """One program a token and head: queries and keys turn in place; keys and values go to the cache."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    half: tl.constexpr = HEAD_DIM // 2
    pairs = tl.arange(0, DIM_BLOCK // 2)
    inside = pairs < half
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + pairs
    low = tl.load(source, inside).to(tl.float32)
    high = tl.load(source + half, inside).to(tl.float32)
    cosine = tl.load(cos + token * half + pairs, inside)
    sine = tl.load(sin + token * half + pairs, inside)
    turned_low, turned_high = low * cosine - high * sine, high * cosine + low * sine
    tl.store(source, turned_low, inside)
    tl.store(source + half, turned_high, inside)
    if head >= HEADS:
        target = (tl.load(slots + token) * KV_HEADS + head - HEADS) * HEAD_DIM + pairs
        tl.store(keys + target, turned_low, inside)
        tl.store(keys + target + half, turned_high, inside)
        value = source + KV_HEADS * HEAD_DIM
        tl.store(values + target, tl.load(value, inside), inside)
        tl.store(values + target + half, tl.load(value + half, inside), inside)


@triton.jit(do_not_specialize=["table_stride"])
def attend_split(
    qkv,
    keys,
    values,
    page_table,
    table_stride,
    lengths,
    partials,
    log_sums,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One program a sequence, KV head and share of the length. The head's queries are one padded tile."""
    sequence, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    group: tl.constexpr = HEADS // KV_HEADS
    rows, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)
    heads = kv_head * group + rows
    real = (rows < group)[:, None] & (dims < HEAD_DIM)[None, :]
    query_rows = sequence * (HEADS + 2 * KV_HEADS) + heads
    queries = tl.load(qkv + query_rows[:, None] * HEAD_DIM + dims[None, :], real, other=0.0)

    length = tl.load(lengths + sequence)
    share = tl.cdiv(tl.cdiv(length, SPLITS), PAGE) * PAGE
    stop = tl.minimum((split + 1) * share, length)
    peak = tl.full([GROUP_BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    mixed = tl.zeros([GROUP_BLOCK, DIM_BLOCK], tl.float32)
    for start in range(split * share, stop, KEY_BLOCK):
        tokens = start + tl.arange(0, KEY_BLOCK)
        visible = tokens < stop
        pages = tl.load(page_table + sequence * table_stride + tokens // PAGE, visible, other=0).to(tl.int64)
        offsets = ((pages * PAGE + tokens % PAGE) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims[None, :]
        cached = visible[:, None] & (dims < HEAD_DIM)[None, :]
        key_tile = tl.load(keys + offsets, cached, other=0.0)
        value_tile = tl.load(values + offsets, cached, other=0.0)
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
        scores = tl.where(visible[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(value_tile.dtype), value_tile, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # changes only an empty share, whose peak of -inf gives it no weight
    entries = (sequence * HEADS + heads) * SPLITS + split
    tl.store(partials + entries[:, None] * HEAD_DIM + dims[None, :], mixed / total[:, None], real)
    tl.store(log_sums + entries, peak + tl.log(total), rows < group)


@triton.jit
def merge_splits(partials, log_sums, out, HEAD_DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    """One program a sequence and head. Padding, which has no keys, gives zeros."""
    row = tl.program_id(0).to(tl.int64)
    entries, dims = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIM_BLOCK)
    logs = tl.load(log_sums + entries)
    weights = tl.exp(logs - tl.maximum(tl.max(logs, 0), -1e30))
    shares = tl.load(partials + entries[:, None] * HEAD_DIM + dims[None, :], (dims < HEAD_DIM)[None, :], other=0.0)
    merged = tl.sum(shares * weights[:, None], 0) / tl.maximum(tl.sum(weights, 0), 1.0)
    tl.store(out + row * HEAD_DIM + dims, merged, dims < HEAD_DIM)
