"""Teaching a model to look back: the paper's Dynamic Visual Reaffirmation."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
