"""The PyTorch frontend: the same names as `hidet.graph.frontend.torch`."""

from hidet.graph.frontend.torch import DynamoConfig, FallbackWarning, Interpreter, dynamo_config, from_torch, refresh

__all__ = ["DynamoConfig", "FallbackWarning", "Interpreter", "dynamo_config", "from_torch", "refresh"]
