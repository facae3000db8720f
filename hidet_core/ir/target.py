"""The hardware that a graph is built for."""

from attrs import frozen

from hidet_core.ir.dtypes import DataType


@frozen(kw_only=True)
class Target:
    """All that rules and schedules may know of the hardware. `caches` holds one core's data caches, L1 first.

    `features` are the back end's words for what else it can do. A back end may add fields in a subclass.
    """

    backend: str
    arch: str
    vector_bytes: int
    vector_registers: int = 0
    caches: tuple[int, ...] = ()
    features: tuple[str, ...] = ()

    def lanes(self, dtype: DataType) -> int:
        """How many elements fill one vector register."""
        return max(1, self.vector_bytes // dtype.nbytes)
