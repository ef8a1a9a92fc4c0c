from .options import TrainOptions as TrainOptions
from .run import DataOptions as DataOptions
from .run import train as train
