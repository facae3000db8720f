"""Graphs in files: the saved `FlowGraph`, and the instruments that write out what each pass does."""

from hidet_graph_io.identify import saved_kind
from hidet_graph_io.operator_classes import OperatorClasses

__all__ = ["OperatorClasses", "saved_kind"]
