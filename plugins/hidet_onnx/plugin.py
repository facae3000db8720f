"""The entry module: the frontend, the hook that adds converters, and the bundled ones."""

# mypy: disable-error-code="empty-body"

from hidet_core import Frontend, hookimpl, hookspec
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.module import is_model, load_graph, parse_model


@hookspec
def register_onnx_converter() -> list[OnnxConverter]:
    """`OnnxConverter` records: how ONNX nodes become operators."""


@hookimpl(specname="register_onnx_converter")
def register_bundled_converters() -> list[OnnxConverter]:
    from hidet_onnx.converters import BUNDLED  # noqa: PLC0415 - running a saved model needs none of them

    return BUNDLED


@hookimpl
def register_frontend() -> list[Frontend]:
    return [Frontend("onnx", is_model, load_graph, cacheable=True, snapshot=parse_model)]
