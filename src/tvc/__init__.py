"""Take-along Visual Conditioning: make a vision-language model look at its image again while it reasons."""

import lazy_loader

# The exports stand in the stub. They load on first use, so that `tvc --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
