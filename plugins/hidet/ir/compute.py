"""Tensors defined element by element."""

from hidet_core import TensorNode, arg_reduce, compute, reduce, scan, tensor_input

__all__ = ["TensorNode", "arg_reduce", "compute", "reduce", "scan", "tensor_input"]
