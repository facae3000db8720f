"""What an operator's definition is written in."""

from hidet.ir import compute, dtypes, expr, primitives, task
from hidet_core import DataType, Task, data_type

__all__ = ["DataType", "Task", "compute", "data_type", "dtypes", "expr", "primitives", "task"]
