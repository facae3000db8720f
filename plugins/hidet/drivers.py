"""Building a task or a graph."""

from hidet_lang.drivers import build_flow_graph, build_task

__all__ = ["build_flow_graph", "build_task"]
