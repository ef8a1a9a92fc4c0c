"""The paper's compression: 2-D average pooling of an image's features, after the connector."""

import torch
import torch.nn.functional as F


def average_pool(features: torch.Tensor, kernel: int) -> torch.Tensor:
    """[tiles, H, W, D] -> [tiles, ceil(H/kernel), ceil(W/kernel), D]. Edges average only their real cells."""
    if kernel == 1:
        return features
    pooled = F.avg_pool2d(features.permute(0, 3, 1, 2).float(), kernel, ceil_mode=True)
    return pooled.permute(0, 2, 3, 1).to(features.dtype)
