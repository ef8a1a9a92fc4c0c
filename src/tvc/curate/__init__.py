"""Turning chains of thought into training data that looks back (the paper's DVR)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
