from .options import ServeOptions as ServeOptions
from .run import serve as serve
