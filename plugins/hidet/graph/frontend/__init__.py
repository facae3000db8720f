"""Models from other frameworks."""

from hidet.graph.frontend import onnx
from hidet_onnx import from_onnx

__all__ = ["from_onnx", "onnx"]
