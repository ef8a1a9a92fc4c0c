"""A GPU as far as plain torch knows it. That is all that `transformers`' decoder needs, so it imports no Triton."""

import torch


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

    def spare_bytes(self) -> int:
        torch.cuda.empty_cache()
        devices = range(self.gpus) if self.gpus > 1 else [self.device]
        free = self.gpus * min(torch.cuda.mem_get_info(device)[0] for device in devices)
        return int(0.6 * free)  # the rest is for the vision tower's and a prefill's activations
