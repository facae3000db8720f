"""The ONNX frontend: the same names as `hidet.graph.frontend.onnx`."""

from hidet.graph.frontend.onnx import OnnxModule, from_onnx

__all__ = ["OnnxModule", "from_onnx"]
