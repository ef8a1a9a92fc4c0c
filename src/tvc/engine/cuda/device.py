"""A GPU as far as plain torch knows it. That is all that `transformers`' decoder needs, so it imports no Triton."""

from typing import Any

import torch

_USABLE, _LEAST_FOR_CACHE = 0.85, 0.25  # of the free memory; the allocator cannot use all of it
_MOST_PATCHES = 65_536  # of the largest image, and of those that are encoded together
_BYTES_A_LOGIT = 32  # top-p holds it several times in float32, with its rank


class CudaDevice:
    has_kernels = False
    max_batch = 256
    max_step_tokens = 8192
    # Well under where a GPU's arithmetic starts to count, since each drafted token reads the cache for itself.
    free_rows = 16
    max_proposal_rows = 32
    fixed_shape_decode = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpus: int = 1) -> None:
        self.device, self.dtype, self.gpus = device, dtype, gpus

    def active(self) -> torch.cuda.device:
        """Triton launches on the current GPU. Under its interpreter there is none, and -1 changes nothing."""
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def adopt(self, modules: torch.nn.Module) -> None:
        modules.to(self.device)

    def spare_bytes(self, config: Any) -> int:
        """On a small card the cache still gets its share, and then only an image too large for the rest fails."""
        torch.cuda.empty_cache()
        devices = range(self.gpus) if self.gpus > 1 else [self.device]
        free = min(torch.cuda.mem_get_info(device)[0] for device in devices)
        return self.gpus * int(max(_USABLE * free - self._working_bytes(config), _LEAST_FOR_CACHE * free))

    def _working_bytes(self, config: Any) -> int:
        """The peaks of the vision tower, of a prefill and of sampling. Graphs keep the first logits for good."""
        text, vision = config.get_text_config(), config.vision_config
        tower = _MOST_PATCHES * 20 * (getattr(vision, "embed_dim", None) or vision.hidden_size)
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        prefill = self.max_step_tokens * (3 * inner + 8 * text.hidden_size)
        return (tower + prefill) * self.dtype.itemsize + self.max_batch * text.vocab_size * _BYTES_A_LOGIT
