"""PyTorch models as modules, and the settings of `torch.compile(backend="hidet")`."""

from hidet_torch import DynamoConfig, FallbackWarning, Interpreter, dynamo_config, from_torch, refresh

__all__ = ["DynamoConfig", "FallbackWarning", "Interpreter", "dynamo_config", "from_torch", "refresh"]
