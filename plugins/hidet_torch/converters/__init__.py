"""The bundled converters: one table for each family of operators.

An operator is here if core ATen keeps it, if it must stay whole, or if it is so common that having torch take it apart
would slow the tracing. The importer casts each result to torch's dtype, and adds or drops axes of size 1.
"""

from hidet_torch.converter import TorchConverter
from hidet_torch.converters import elementwise, indexing, layout, linear, norms, reductions, sources, windows

BUNDLED = [
    TorchConverter(name if name.startswith("prims.") else f"aten.{name}", convert)
    for family in (elementwise, indexing, layout, linear, norms, reductions, sources, windows)
    for names, convert in family.CONVERTERS.items()
    for name in names.split()
]
