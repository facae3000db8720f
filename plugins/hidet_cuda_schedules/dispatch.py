"""Choose the kernels for a product: by a model of the hardware where its sizes are known, and else at each run.

    one row                few tiles                          many tiles
    `few_rows`             small ones, perhaps split-K        large ones

The model's figures are nominal ones for an A100. They have only to rank the tilings, and the tuner can overrule them.
"""

import math
from collections.abc import Iterator
from typing import Any

from attrs import asdict, evolve, frozen

from hidet_core import Schedule, Target, UnsupportedError
from hidet_core.ir import Const, Dim, Symbol, as_expr, float32, is_static, rewrite, select, simplify, volume
from hidet_cuda_schedules.one_row import MOST_ROWS, few_rows
from hidet_cuda_schedules.product import Product, ProductTask, Settings, has_ampere_instructions
from hidet_cuda_schedules.tiled import Tiling, add_parts, tiled_product
from hidet_lang import Script, as_tensor_pointer, inline, script, workspace

_TENSOR_CORES = (
    Tiling(128, 128, 64, 2, 2),
    Tiling(128, 64, 64, 2, 2),
    Tiling(64, 64, 128, 2, 2),
    Tiling(16, 64, 128, 1, 4),
)
_CUDA_CORES = Tiling(128, 128, 64, 4, 2), Tiling(128, 64, 64, 4, 1), Tiling(64, 64, 64, 2, 2), Tiling(16, 64, 128, 2, 2)
_MORE_FOR_TENSOR_CORES = (
    Tiling(256, 128, 64, 4, 2),
    Tiling(128, 256, 64, 2, 4),
    Tiling(128, 128, 128, 2, 2),
    Tiling(128, 128, 128, 2, 4),
    Tiling(64, 128, 128, 2, 2),
    Tiling(32, 64, 128, 2, 2),
)
_MORE_FOR_CUDA_CORES = Tiling(128, 128, 128, 4, 2), Tiling(64, 128, 64, 2, 2), Tiling(32, 64, 64, 2, 2)
_PARTS = 1, 2, 4, 8, 16

_MULTIPROCESSORS = 108
# For one multiprocessor in one clock: products on ordinary cores, bytes of operands on tensor cores, bytes from L2.
_FMAS, _MMA_BYTES, _L2_BYTES = 64, 2048, 32
_CLOCKS_TO_START_A_BLOCK, _CLOCKS_TO_ADD_PARTS = 1000, 4000
# What a symbolic size is taken to be in a small run, and in a large one.
_SMALL, _LARGE = 128, 1 << 16


@frozen
class _Sizes:
    batches: int
    rows: int
    columns: int
    depth: int

    def tiles(self, tiling: Tiling) -> int:
        return self.batches * -(-self.rows // tiling.rows) * -(-self.columns // tiling.columns)


@frozen
class _Choice:
    tiling: Tiling
    parts: int


def _least(size: Dim) -> int:
    """The size when every symbol is 1."""
    value = simplify(rewrite(as_expr(size), lambda node: as_expr(1) if isinstance(node, Symbol) else None))
    return int(value.value) if isinstance(value, Const) else 1


@frozen
class _Chooser:
    product: Product
    settings: Settings
    target: Target

    def clocks(self, choice: _Choice, sizes: _Sizes) -> float:
        tiling, dtype = choice.tiling, self.product.dtype
        blocks = sizes.tiles(tiling) * choice.parts
        rate = _MMA_BYTES / dtype.nbytes if self.settings.tensor_cores else _FMAS
        each_k = tiling.rows * tiling.columns / rate + (tiling.rows + tiling.columns) * dtype.nbytes / _L2_BYTES
        depth = math.ceil(sizes.depth / choice.parts / tiling.depth(dtype)) * tiling.depth(dtype)
        traffic = 8 * blocks * tiling.rows * tiling.columns / (_L2_BYTES * _MULTIPROCESSORS)
        adding = _CLOCKS_TO_ADD_PARTS + traffic if choice.parts > 1 else 0
        return -(-blocks // _MULTIPROCESSORS) * (_CLOCKS_TO_START_A_BLOCK + depth * each_k) + adding

    def _deepened(self, tiling: Tiling) -> Tiling:
        """With a fourth slot, if two blocks still share a multiprocessor."""
        deeper = evolve(tiling, slots=tiling.slots + 1)
        return deeper if 2 * deeper.shared_bytes(self.product.kept(1)) < self.target.caches[0] else tiling

    def choices(self, space: int = 0) -> Iterator[_Choice]:
        cores = self.settings.tensor_cores
        tilings: list[Tiling] = list(map(self._deepened, _TENSOR_CORES if cores else _CUDA_CORES))
        if space:
            tilings += _MORE_FOR_TENSOR_CORES if cores else _MORE_FOR_CUDA_CORES
        if space > 1:
            tilings = [evolve(tiling, slots=slots) for tiling in tilings for slots in (2, 3, 4, 5)]
        for tiling in tilings:
            for parts in [self.settings.parts] if self.settings.parts else _PARTS:
                if tiling.shared_bytes(self.product.kept(parts)) <= self.target.caches[0]:
                    yield _Choice(tiling, parts)

    def best(self, sizes: _Sizes) -> _Choice:
        """The depth is split only to give idle multiprocessors work, or when that is asked for."""
        wanted = [
            choice
            for choice in self.choices()
            if choice.parts in (1, self.settings.parts) or sizes.tiles(choice.tiling) < _MULTIPROCESSORS
        ]
        return min(wanted, key=lambda choice: self.clocks(choice, sizes))

    def guess(self, rows: int) -> _Sizes:
        """The sizes, with `rows` for a symbolic number of those, and modest figures for any others."""
        product = self.product
        tall = product.rows if isinstance(product.rows, int) else max(rows, _least(product.rows))
        columns, depth = (x if isinstance(x, int) else max(_SMALL, _least(x)) for x in (product.columns, product.depth))
        many = 1 if isinstance(product.batches, int) or not isinstance(product.rows, int) else max(1, rows // _SMALL)
        return _Sizes(_least(product.batches) * many, tall, columns, depth)

    def small_and_large(self) -> tuple[_Choice, _Choice, int]:
        """Two choices, and the most elements of the result for which the first is the better."""
        small, large = self.best(self.guess(_SMALL)), self.best(self.guess(_LARGE))
        scale = _SMALL
        while scale < _LARGE and self.clocks(small, sizes := self.guess(2 * scale)) <= self.clocks(large, sizes):
            scale *= 2
        sizes = self.guess(scale)
        return small, large, sizes.batches * sizes.rows * sizes.columns


@inline
def _launch(product: Product, choice: _Choice, tensor_cores: bool, chosen: Any) -> None:
    """`chosen` is when this runs. At other times it takes no workspace."""
    shape = [choice.parts, product.batches, product.rows, product.columns]
    if choice.parts == 1:
        tiled_product(product, choice.tiling, tensor_cores)()
    else:
        partial = as_tensor_pointer(workspace(float32, [select(chosen, volume(shape), 0)]), float32, shape)
        tiled_product(product, choice.tiling, tensor_cores, partial)()
        add_parts(product, partial)()


def _implement(task: ProductTask, target: Target, parts: int = 0, **tiling: int) -> Script:
    product, settings = task.product, task.attrs["settings"]
    if settings.tensor_cores and not has_ampere_instructions(target):
        raise UnsupportedError(f"set_mma('mma') works from sm_80 on, and this is a build for {target.arch}")
    small, large, limit = _Chooser(product, settings, target).small_and_large()
    if tiling:
        small = large = _Choice(Tiling(**tiling), parts)
    sizes = [product.batches, product.rows, product.columns]
    rows = _least(product.rows)
    streams = product.transposed and not tiling and settings.parts in (None, 1)
    has_few_rows = streams and 0 < rows <= (MOST_ROWS if is_static([product.rows]) else 1) and product.rows == rows

    @script
    def launch() -> None:
        if has_few_rows:
            few_rows(product, rows)()
        elif small != large and volume(sizes) <= limit:
            _launch(product, small, settings.tensor_cores, volume(sizes) <= limit)
        else:
            _launch(product, large, settings.tensor_cores, True)

    return launch


def _candidates(task: ProductTask, target: Target, space: int) -> list[dict[str, int]]:
    """Each tiling with the parts that suit it best; or with all that may, if those are to be searched."""
    chooser = _Chooser(task.product, task.attrs["settings"], target)
    sizes = chooser.guess(_LARGE)
    ranked = sorted(chooser.choices(space), key=lambda choice: chooser.clocks(choice, sizes))
    kept: dict[object, _Choice] = {}
    for choice in ranked:
        if choice.parts == 1 or chooser.settings.parts or choice.parts * choice.tiling.depth_bytes <= sizes.depth:
            kept.setdefault(choice if chooser.settings.search else choice.tiling, choice)
    return [{**asdict(choice.tiling), "parts": choice.parts} for choice in kept.values()]


SCHEDULE = Schedule(
    "product", "cuda", _implement, task=ProductTask, prologues=lambda task: task.attrs["free"], candidates=_candidates
)
