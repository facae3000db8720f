"""How the operands of a product are stored, and how the micro-kernel turns one line of a panel into vectors.

floats, int8     one element for each column                        widened to float32 in registers
nibbles          column j and column j + width / 2 share a byte     likewise
integer          four steps of the sum for each column, together    multiplied as bytes, into int32
pairs            the same with two steps, where `a` is int16        widened to 16 bits in registers
"""

from typing import Any

from attrs import frozen

from hidet_core import DataType, TensorNode
from hidet_core.ir import Dim, Expr, cast, float32, int8, int16, int32, select
from hidet_lang import as_tensor_pointer, dot_bytes, dot_pairs, fma, inline, vload


@frozen
class Encoding:
    """The types of `a` and `b`. If there is a `group`, so many steps of the sum share a scale.

    The scales are those of the columns of `b`, or in an integer product those of the rows of `a`.
    """

    a: DataType = float32
    b: DataType = float32
    nibbles: bool = False
    group: int = 0

    @property
    def is_integer(self) -> bool:
        return self.a.is_integer()

    @property
    def steps(self) -> int:
        """How many steps of the sum one line holds."""
        return int32.nbytes // self.a.nbytes if self.is_integer else 1

    @property
    def accumulator(self) -> DataType:
        return int32 if self.is_integer else float32

    @property
    def result(self) -> DataType:
        return float32 if self.group else self.accumulator

    def line(self, width: int) -> int:
        """The elements in a line of a panel."""
        return width // 2 if self.nibbles else width * self.steps

    def element(self, b: TensorNode, outer: list[Any], k: Dim, column: Expr, width: int) -> Expr:
        """What row `k` and `column` of the matrix were, in `b[*outer, panels, lines, line]`."""
        panel, place = column // width, column % width
        if not self.nibbles:
            return b[*outer, panel, k // self.steps, place * self.steps + k % self.steps]
        byte = b[*outer, panel, k, place % (width // 2)]
        level: Expr = select(place < width // 2, byte << 4, byte) >> cast(4, int8)
        return level

    def multiply_add(self, element: Expr, vector: Expr, total: Expr) -> Expr:
        if self.a is int16:
            return dot_pairs(cast(element, total.dtype), vector, total)
        if self.is_integer:
            return dot_bytes(cast(element, total.dtype), vector, total, signed=self.a is int8)
        return fma(element, vector, total)


FLOAT32 = Encoding()


@inline
def load_line(encoding: Encoding, start: Expr, vectors: int, lanes: int) -> list[Expr]:
    """The first `vectors` of the line at the address `start`."""
    column = {1: encoding.b, 2: int16, 4: int32}[encoding.steps]
    line = as_tensor_pointer(start, column, [vectors * lanes])
    if encoding.is_integer:
        return [vload(~line[j * lanes], lanes) for j in range(vectors)]
    if encoding.nibbles:
        both = [cast(vload(~line[j * lanes], lanes), int32) for j in range(vectors // 2)]
        return [cast(level, float32) for level in [byte << 28 >> 28 for byte in both] + [byte >> 4 for byte in both]]
    return [cast(vload(~line[j * lanes], lanes), float32) for j in range(vectors)]
