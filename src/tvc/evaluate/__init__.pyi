from .result import Evaluation as Evaluation
from .run import ClusterOptions as ClusterOptions
from .run import DataOptions as DataOptions
from .run import JudgeOptions as JudgeOptions
from .run import evaluate as evaluate
from .saved import compare as compare
from .saved import grade as grade
