"""The operators. This package exports their functions; each of its public modules exports their classes too.

`attention`, `conv`, `einsum` and `matmul` here are the functions. `from hidet_ops.matmul import MatmulOp` works
all the same.
"""

from hidet_ops.activation import clip, gelu, hardsigmoid, hardswish, leaky_relu, logsoftmax, prelu, relu, relu6, sigmoid, silu, softmax
from hidet_ops.arithmetic import abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clamp, cos, cosh, divide, erf, exp, expm1, floor, floor_divide, fmod, log, log10, log1p, log2, maximum, minimum, mod, multiply, negative, pow, reciprocal, round, rsqrt, sign, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where
from hidet_ops.attention import attention
from hidet_ops.compare import equal, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, logical_and, logical_not, logical_or, logical_xor, not_equal
from hidet_ops.conv import conv, conv1d, conv1d_transpose, conv2d, conv2d_transpose, conv3d, conv3d_transpose, conv_transpose
from hidet_ops.create import arange, assume, from_values, full
from hidet_ops.einsum import einsum
from hidet_ops.image import resize2d
from hidet_ops.matmul import matmul
from hidet_ops.normalize import batch_norm_infer, group_norm, instance_norm, layer_norm
from hidet_ops.pool import adaptive_avg_pool, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, avg_pool, avg_pool1d, avg_pool2d, avg_pool3d, max_pool, max_pool1d, max_pool2d, max_pool3d
from hidet_ops.quant import symmetric_dequantize, symmetric_quantize
from hidet_ops.reduce import all, any, argmax, argmin, cumsum, max, mean, min, prod, std, sum, var
from hidet_ops.transform import concat, pad, barrier, broadcast, cast, flatten, reshape, squeeze, tile, transpose, unsqueeze, gather_elements, split, strided_slice, take, tril, triu, getitem

__all__ = ['abs', 'acos', 'acosh', 'adaptive_avg_pool', 'adaptive_avg_pool1d', 'adaptive_avg_pool2d', 'adaptive_avg_pool3d', 'add', 'all', 'any', 'arange', 'argmax', 'argmin', 'asin', 'asinh', 'assume', 'atan', 'atan2', 'atanh', 'attention', 'avg_pool', 'avg_pool1d', 'avg_pool2d', 'avg_pool3d', 'barrier', 'batch_norm_infer', 'bitwise_and', 'bitwise_invert', 'bitwise_left_shift', 'bitwise_or', 'bitwise_right_shift', 'bitwise_xor', 'broadcast', 'cast', 'ceil', 'clamp', 'clip', 'concat', 'conv', 'conv1d', 'conv1d_transpose', 'conv2d', 'conv2d_transpose', 'conv3d', 'conv3d_transpose', 'conv_transpose', 'cos', 'cosh', 'cumsum', 'divide', 'einsum', 'equal', 'erf', 'exp', 'expm1', 'flatten', 'floor', 'floor_divide', 'fmod', 'from_values', 'full', 'gather_elements', 'gelu', 'getitem', 'greater', 'greater_equal', 'group_norm', 'hardsigmoid', 'hardswish', 'instance_norm', 'isfinite', 'isinf', 'isnan', 'layer_norm', 'leaky_relu', 'less', 'less_equal', 'log', 'log10', 'log1p', 'log2', 'logical_and', 'logical_not', 'logical_or', 'logical_xor', 'logsoftmax', 'matmul', 'max', 'max_pool', 'max_pool1d', 'max_pool2d', 'max_pool3d', 'maximum', 'mean', 'min', 'minimum', 'mod', 'multiply', 'negative', 'not_equal', 'pad', 'pow', 'prelu', 'prod', 'reciprocal', 'relu', 'relu6', 'reshape', 'resize2d', 'round', 'rsqrt', 'sigmoid', 'sign', 'silu', 'sin', 'sinh', 'softmax', 'split', 'sqrt', 'square', 'squeeze', 'std', 'strided_slice', 'subtract', 'sum', 'symmetric_dequantize', 'symmetric_quantize', 'take', 'tan', 'tanh', 'tile', 'transpose', 'tril', 'triu', 'trunc', 'unsqueeze', 'var', 'where']
