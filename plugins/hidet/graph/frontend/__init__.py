"""Models from other frameworks."""

from hidet.graph.frontend import onnx, torch
from hidet_onnx import from_onnx
from hidet_torch import from_torch

__all__ = ["from_onnx", "from_torch", "onnx", "torch"]
