"""The paged KV cache on a GPU, and attention over it."""

import torch
import triton

from tvc.engine.batch import Batch, slots_of, upload
from tvc.engine.cuda.launch import is_hopper, launch
from tvc.engine.cuda.triton_kernels import attend_split, attend_tile, merge_splits, rotate_and_store
from tvc.engine.kernels import Attention, AttentionShape
from tvc.engine.pages import PAGE_TOKENS

_PROGRAMS_TO_FILL_A_GPU = 1024
_MAX_SPLITS = 16


class CudaCache:
    def __init__(self, shape: AttentionShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self._shape = shape
        size = (2, shape.layers, shape.kv_heads, pages, PAGE_TOKENS, shape.head_dim)
        self._pages = torch.empty(size, dtype=dtype, device=device)
        self._keys, self._values = (half.unbind() for half in self._pages.flatten(3, 4))
        self._dim_block = max(16, triton.next_power_of_2(shape.head_dim))
        self._sizes = (shape.heads, shape.kv_heads, shape.head_dim, self._dim_block)
        self._group = shape.heads // shape.kv_heads
        roomy = is_hopper(device) and dtype.itemsize == 2  # the larger tiles need Hopper's shared memory
        self._tile_rows = max(128 if roomy else 128 // dtype.itemsize, triton.next_power_of_2(self._group))
        self._prefill_tuning = {"KEY_BLOCK": 128 // dtype.itemsize, "num_warps": 8 if roomy else 4, "num_stages": 3}
        self._decode_tuning = {"KEY_BLOCK": (256 if roomy else 128) // dtype.itemsize, "num_warps": 4, "num_stages": 3}

    def attention(self, batch: Batch, cos: torch.Tensor, sin: torch.Tensor) -> Attention:
        shape, tokens = self._shape, len(batch.token_ids)
        rotation = (cos.contiguous(), sin.contiguous(), batch.slots)
        turned = triton.next_power_of_2(self._group + 1)  # a KV head's queries, and its key
        singles = sum(stop - start == 1 for start, stop in batch.spans)
        tiles = upload(self._tiles(batch, singles), cos.device) if singles < tokens else None

        def attend_layer(layer: int, qkv: torch.Tensor) -> torch.Tensor:
            stored = (self._keys[layer], self._values[layer], self._keys[layer].stride(0))
            launch(
                rotate_and_store, (tokens, shape.kv_heads), qkv, *rotation, *stored, *self._sizes, turned, num_warps=2
            )
            out = qkv.new_empty(tokens, shape.heads * shape.head_dim)
            inputs = (qkv, *stored, batch.page_table, batch.page_table.stride(0))
            if singles:
                self._decode(inputs, batch.lengths, singles, out)
            if tiles is not None:
                grid, sizes = (len(tiles) * shape.kv_heads,), (*self._sizes, self._tile_rows)
                launch(attend_tile, grid, *inputs, tiles, out, *sizes, PAGE=PAGE_TOKENS, **self._prefill_tuning)
            return out

        return attend_layer

    def keys(self, layer: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        return self._keys[layer][:, slots_of(pages, torch.arange(length, device=pages.device))].transpose(1, 2)

    def copy_pages(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self._pages.index_copy_(3, targets, self._pages.index_select(3, sources))

    def _tiles(self, batch: Batch, singles: int) -> torch.Tensor:
        """Those with the most keys come first, so that no long one runs on alone at the end."""
        tiles, row, size = [], singles, self._tile_rows // self._group
        for sequence, (start, stop) in enumerate(batch.spans[singles:], singles):
            tiles += [(sequence, row + at - start, at, min(size, stop - at)) for at in range(start, stop, size)]
            row += stop - start
        return torch.tensor(sorted(tiles, key=lambda tile: -tile[2]), dtype=torch.int32)

    def _decode(self, inputs: tuple, lengths: torch.Tensor, sequences: int, out: torch.Tensor) -> None:
        shape = self._shape
        splits = min(_MAX_SPLITS, triton.cdiv(_PROGRAMS_TO_FILL_A_GPU, sequences * shape.kv_heads))
        partials = out.new_empty(sequences, shape.heads, splits, shape.head_dim, dtype=torch.float32)
        log_sums = out.new_empty(sequences, shape.heads, splits, dtype=torch.float32)
        grid, sizes = (splits, shape.kv_heads, sequences), (*self._sizes, max(16, triton.next_power_of_2(self._group)))
        launch(
            attend_split, grid, *inputs, lengths, partials, log_sums, *sizes, PAGE=PAGE_TOKENS, **self._decode_tuning
        )
        merged = (shape.head_dim, self._dim_block, triton.next_power_of_2(splits))
        launch(merge_splits, (sequences * shape.heads,), partials, log_sums, out, splits, *merged, num_warps=1)
