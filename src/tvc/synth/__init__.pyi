from .options import SynthOptions as SynthOptions
from .run import synth as synth
