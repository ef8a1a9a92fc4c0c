"""Whether our kernels work on this GPU: one small layer with the model's own heads, against plain torch."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tvc.engine.batch import Batch
from tvc.engine.cuda.graphs import GraphedDecode
from tvc.engine.decoder import FusedDecoder
from tvc.engine.kernels import AttentionShape, Kernels
from tvc.engine.pages import PAGE_TOKENS

_PAGES, _PREFILLED, _TOKENS = 3, 2 * PAGE_TOKENS + 1, 2 * PAGE_TOKENS + 3
_TOLERANCE = 0.08  # of the logits' norm; bfloat16 alone is off by a quarter of that


@torch.inference_mode()
def check_kernels(kernels: Kernels, shape: AttentionShape) -> None:
    """Raises unless a prefill, a capture and a replay all agree."""
    heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
    device, width = kernels.device, 16 * shape.heads
    sizes = {"hidden_size": width, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
    config = LlamaConfig.from_dict(heads | sizes | {"initializer_range": width**-0.5})
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=kernels.dtype, attn_implementation="eager").to(device)
        ids = torch.randint(64, (_TOKENS,)).to(device)
    expected = model(ids[None]).logits[0].float()
    decoder = FusedDecoder(model, [0] * (shape.head_dim // 2), kernels)
    cache = decoder.paged_cache(AttentionShape(1, shape.heads, shape.kv_heads, shape.head_dim), _PAGES + 1)

    def batch(start: int, stop: int) -> Batch:
        at, pages = torch.arange(start, stop), torch.arange(_PAGES, dtype=torch.int32)[None]
        return Batch(
            ids[start:stop].cpu(),
            at[:, None].repeat(1, 3),
            at,
            pages,
            torch.tensor([stop], dtype=torch.int32),
            [(start, stop)],
        )

    graphs = GraphedDecode(lambda each: (decoder.logits(decoder.forward(each, cache)), []), device, 1, _TOKENS, _PAGES)
    with kernels.active():
        found = [decoder.logits(decoder.forward(batch(0, _PREFILLED).to(device), cache))]
        found += [graphs.run(batch(at, at + 1))[0].clone() for at in range(_PREFILLED, _TOKENS)]
    error = float(((torch.cat(found).float() - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error < _TOLERANCE:
        raise ArithmeticError(f"their logits are off by {error:.0%}")
