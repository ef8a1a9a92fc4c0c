from .options import DiagnoseOptions as DiagnoseOptions
from .run import ClusterOptions as ClusterOptions
from .run import DataOptions as DataOptions
from .run import diagnose as diagnose
