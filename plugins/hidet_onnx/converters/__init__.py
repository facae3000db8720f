"""The bundled converters: one table for each family of operators.

An operator has a second row only where a later opset changed its meaning or moved an attribute to an input. An added
attribute needs none, since the schema supplies its default and an unread one is refused.
"""

from hidet_onnx.converters import (
    attention,
    casts,
    control,
    elementwise,
    indexing,
    layout,
    linear,
    norms,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    selection,
    sequences,
    signals,
    sources,
    windows,
)

_FAMILIES = (
    attention,
    casts,
    control,
    elementwise,
    indexing,
    layout,
    linear,
    norms,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    selection,
    sequences,
    signals,
    sources,
    windows,
)

BUNDLED = [converter for family in _FAMILIES for converter in family.CONVERTERS]
