"""The Triton kernels in plain torch. The interpreter is too slow for whole jobs, and has tests of its own."""

import torch
import torch.nn.functional as F

from tvc.engine.batch import slots_of


def rms_norm(_grid, x, weight, out, epsilon, *_):
    out.copy_(F.rms_norm(x.float(), weight.shape, weight.float(), epsilon))


def silu_gate(_grid, fused, out, width, *_):
    out.copy_(F.silu(fused[:, :width].float()) * fused[:, width:])


def rotate_and_store(_grid, qkv, cos, sin, slots, keys, values, _stride, heads, kv_heads, head_dim, *_):
    turned, own_values = qkv.view(len(qkv), -1, head_dim).split([heads + kv_heads, kv_heads], 1)
    (low, high), cos, sin = turned.float().chunk(2, -1), cos[:, None], sin[:, None]
    turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
    keys[:, slots], values[:, slots] = turned[:, heads:].transpose(0, 1), own_values.transpose(0, 1)


def _attend(rows, keys, values, pages, length, heads):
    """[rows, heads, head_dim] for the last tokens of a sequence."""
    slots, queries = slots_of(pages, torch.arange(length)), rows.unflatten(1, (-1, keys.shape[2]))[:, :heads]
    seen = torch.ones(len(rows), length, dtype=torch.bool).tril(length - len(rows))
    inputs = (each.float() for each in (queries.transpose(0, 1), keys[:, slots], values[:, slots]))
    return F.scaled_dot_product_attention(*inputs, seen, enable_gqa=True).transpose(0, 1)


def attend_tile(_grid, qkv, keys, values, _stride, table, _table_stride, tiles, out, heads, *_):
    for sequence, row, start, count in tiles.tolist():
        rows = slice(row, row + count)
        out[rows] = _attend(qkv[rows], keys, values, table[sequence], start + count, heads).flatten(1)


def attend_split(grid, qkv, keys, values, _stride, table, _table_stride, lengths, partials, _log_sums, heads, *_):
    """All of it goes in the first split."""
    for row, length in enumerate(lengths[: grid[2]].tolist()):
        partials[row, :, 0] = _attend(qkv[row : row + 1], keys, values, table[row], length, heads)[0] if length else 0


def merge_splits(_grid, partials, _log_sums, out, *_):
    out[: len(partials)] = partials[:, :, 0].flatten(1)
