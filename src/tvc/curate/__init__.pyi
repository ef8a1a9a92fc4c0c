from .options import CurateOptions as CurateOptions
from .run import DataOptions as DataOptions
from .run import Lengths as Lengths
from .run import curate as curate
from .zoom import curate_zoom as curate_zoom
