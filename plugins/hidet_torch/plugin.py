"""The entry module: the frontend, the hook that adds converters, and the bundled ones."""

# mypy: disable-error-code="empty-body"

from typing import Any

from hidet_core import Frontend, HostFunction, hookimpl, hookspec
from hidet_torch.converter import TorchConverter
from hidet_torch.module import is_model, load_graph


@hookspec
def register_torch_converter() -> list[TorchConverter]:
    """`TorchConverter` records: how ATen and `torch.library` operators become ours."""


@hookimpl(specname="register_torch_converter")
def register_aten_converters() -> list[TorchConverter]:
    from hidet_torch import converters  # noqa: PLC0415 - they load torch

    return converters.BUNDLED


def _collective(*tensors: Any, **attributes: Any) -> None:
    from hidet_torch.collectives import run  # noqa: PLC0415 - it loads torch

    run(*tensors, **attributes)


@hookimpl
def register_host_function() -> list[HostFunction]:
    return [HostFunction("torch.collective", _collective)]


@hookimpl
def register_frontend() -> list[Frontend]:
    return [Frontend("torch", is_model, load_graph)]
