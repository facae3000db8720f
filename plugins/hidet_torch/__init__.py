"""The PyTorch frontend. Importing it does not import torch.

torch.compile --> backend --AOTAutograd--> ATen graph --partition--> regions, and eager nodes between them
from_torch, compile --> module --torch.export--> ATen graph --exported--> one FlowGraph

Both go through `importer`, which runs the `converters`.
"""

from hidet_torch.config import DynamoConfig, FallbackWarning, dynamo_config, refresh
from hidet_torch.converter import TorchConverter, TorchNode
from hidet_torch.module import Interpreter, from_torch

__all__ = [
    "DynamoConfig",
    "FallbackWarning",
    "Interpreter",
    "TorchConverter",
    "TorchNode",
    "dynamo_config",
    "from_torch",
    "refresh",
]
