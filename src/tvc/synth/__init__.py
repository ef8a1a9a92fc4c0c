"""Drawn problems with exact answers and worked traces, for running the pipeline without a teacher."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
