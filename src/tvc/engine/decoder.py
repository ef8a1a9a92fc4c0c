"""One Llama-shaped decoder for every family and device, over the checkpoint's own weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tvc.engine.batch import Batch
from tvc.engine.kernels import Activations, AttentionShape, Kernels, PagedCache, Projection, Transform
from tvc.models.language import attending_layers, head_shapes

# Called with a layer's index among those that attend, rows that begin with its rotated queries, and its window.
Watch = Callable[[int, Activations, int | None], None]


class Layer(NamedTuple):
    qkv: Transform
    out: Projection
    gate_up: Projection
    down: Projection


def attention_shape(config: Any) -> AttentionShape:
    """Where layers differ, it has the largest heads, and room for the keys of any."""
    shapes = head_shapes(config)
    head_dim, width = max(size for _, size in shapes), max(heads * size for heads, size in shapes)
    return AttentionShape(len(attending_layers(config)), config.num_attention_heads, -(-width // head_dim), head_dim)


class FusedDecoder:
    def __init__(self, model: Any, rope_axes: list[int], kernels: Kernels) -> None:
        """Takes the weights out of `model`, a `transformers` model, which cannot be used afterwards."""
        language_model = model.get_decoder()
        self._kernels = kernels
        self._embeddings = language_model.embed_tokens.weight.to(kernels.device)
        if model.lm_head.weight is language_model.embed_tokens.weight:  # tied: the head is about to be taken
            self._embeddings = self._embeddings.clone()
        self._frequencies = language_model.rotary_emb.inv_freq.to(kernels.device, torch.float32)
        self._rope_scale = language_model.rotary_emb.attention_scaling
        self._rope_axes = torch.tensor(rope_axes, device=kernels.device)
        self._layers = [self._fuse(layer) for layer in language_model.layers]
        self._head = kernels.projection([model.lm_head], language_model.norm)

    def _fuse(self, layer: Any) -> Layer:
        attention, mlp, projection = layer.self_attn, layer.mlp, self._kernels.projection
        linears = [attention.q_proj, attention.k_proj, attention.v_proj]
        return Layer(
            qkv=self._with_head_norm(projection(linears, layer.input_layernorm), attention),
            out=projection([attention.o_proj]),
            gate_up=projection([mlp.gate_proj, mlp.up_proj], layer.post_attention_layernorm, gated=True),
            down=projection([mlp.down_proj]),
        )

    def _with_head_norm(self, qkv: Projection, attention: Any) -> Transform:
        if not hasattr(attention, "q_norm"):
            return qkv
        pairs = ((attention.q_norm, attention.q_proj), (attention.k_norm, attention.k_proj))
        weights = [norm.weight.expand(linear.out_features // attention.head_dim, -1) for norm, linear in pairs]
        normalise = self._kernels.head_norm(torch.cat(weights), attention.q_norm.variance_epsilon)
        return lambda hidden: normalise(qkv(hidden))

    def paged_cache(self, shape: AttentionShape, pages: int) -> PagedCache:
        return self._kernels.paged_cache(shape, pages)

    def forward(self, batch: Batch, cache: Any, watch: Watch | None = None) -> torch.Tensor:
        """[outputs, D] final states."""
        native = self._kernels.activations
        embedded = self._embeddings[batch.token_ids].to(self._kernels.dtype)
        maps = [(rows, features.split(embedded.shape[1], 1)) for rows, features in batch.image_cells]
        for rows, features in maps:
            embedded[rows] = features[0]
        hidden = native(embedded)
        angles = batch.positions[:, self._rope_axes] * self._frequencies
        attend = cache.attention(batch, angles.cos() * self._rope_scale, angles.sin() * self._rope_scale)
        for index, layer in enumerate(self._layers):
            for rows, features in maps:
                if 0 < index < len(features):
                    embedded[rows] += features[index]  # which is `hidden`, as a tensor
            qkv = layer.qkv(hidden)
            attended = attend(index, qkv)
            if watch:
                watch(index, qkv, None)
            if layer is self._layers[-1] and batch.output_rows is not None:
                # The other tokens were only needed for their keys and values.
                hidden, attended = hidden[native(batch.output_rows)], attended[native(batch.output_rows)]
            layer.out.add_to(hidden, attended)
            layer.down.add_to(hidden, layer.gate_up(hidden))
        return torch.as_tensor(hidden)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self._head(self._kernels.activations(states)))
