from .options import TeacherOptions as TeacherOptions
from .run import ClusterOptions as ClusterOptions
from .run import DataOptions as DataOptions
from .run import JudgeOptions as JudgeOptions
from .run import Lengths as Lengths
from .run import distill as distill
