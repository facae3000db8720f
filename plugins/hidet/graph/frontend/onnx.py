"""ONNX models as modules."""

from hidet_onnx import OnnxModule, from_onnx

__all__ = ["OnnxModule", "from_onnx"]
