"""The steps around the products, as functions that every Winograd kernel of a graph shares."""

# mypy: disable-error-code="valid-type"

from functools import cache

from hidet_cpu_schedules.winograd.matrices import TAPS, times, transforms
from hidet_lang import Script, attrs, cast, fma, grid, register_tensor, script, vload, vstore
from hidet_lang.types import f32, i64


@cache
def input_transform(size: int, lanes: int) -> Script:
    """Spreads a tile's `channels` over the positions, which are `pitch` apart in `out`.

    The tile's corner is at `x[corner]`, and its lines are `line` apart. Only its rows from `top` to `bottom` and its
    columns from `left` to `right` are in the image.
    """
    span, zero = size + 2, cast(0, f32.vector(lanes))

    @script
    def spread(
        x: ~f32,
        corner: i64,
        line: i64,
        channels: i64,
        top: i64,
        bottom: i64,
        left: i64,
        right: i64,
        out: ~f32,
        pitch: i64,
    ) -> None:
        attrs.func_kind = "cpu_internal"
        for c in range(0, channels, lanes):
            turned = register_tensor(f32.vector(lanes), [span, span])
            for j in range(span):
                if left <= j < right:
                    start = corner + j * channels + c
                    column = [vload(~x[start + i * line], lanes) if top <= i < bottom else zero for i in range(span)]
                    for i, value in enumerate(times(transforms(size).inputs, column)):
                        turned[i, j] = value
                else:
                    for i in list(range(span)):
                        turned[i, j] = 0.0
            for i in range(span):
                row = [turned[i, j] for j in range(span)]
                for j, value in enumerate(times(transforms(size).inputs, row)):
                    vstore(~out[(i * span + j) * pitch + c], value)

    return spread


@cache
def output_transform(size: int, lanes: int, width: int) -> Script:
    """Gathers a tile's `width` filters from the positions, `pitch` apart, into `out[size, size, width]`.

    After those it stores a vector of their sums, which is finite if they all are.
    """
    span = size + 2

    @script
    def gather(products: ~f32, pitch: i64, out: ~f32) -> None:
        attrs.func_kind = "cpu_internal"
        total = cast(0, f32.vector(lanes))
        for f in range(0, width, lanes):
            turned = register_tensor(f32.vector(lanes), [size, span])
            for j in grid(span, attrs="u"):
                column = [vload(~products[(i * span + j) * pitch + f], lanes) for i in range(span)]
                for i, value in enumerate(times(transforms(size).outputs, column)):
                    turned[i, j] = value
            for i in grid(size, attrs="u"):
                row = [turned[i, j] for j in range(span)]
                results = times(transforms(size).outputs, row)
                for j, value in enumerate(results):
                    vstore(~out[(i * size + j) * width + f], value)
                total += sum(results[1:], results[0])
        vstore(~out[size * size * width], total)

    return gather


@cache
def direct_tile(size: int, lanes: int, width: int) -> Script:
    """The same tile by the definition, with the weights recovered from their transform.

    The transforms would spread an infinity or a NaN over the whole tile, and turn the one into the other.
    """
    span, matrices = size + 2, transforms(size)

    @script
    def direct(
        x: ~f32, corner: i64, line: i64, channels: i64, top: i64, bottom: i64, left: i64, right: i64, w: ~f32, out: ~f32
    ) -> None:
        attrs.func_kind = "cpu_internal"
        for place in range(0, size * size * width, lanes):
            vstore(~out[place], cast(0, f32.vector(lanes)))
        for c, vector in grid(channels, width // lanes):
            f, taps = vector * lanes, register_tensor(f32.vector(lanes), [TAPS, TAPS])
            kept = [
                [vload(~w[((i * span + j) * channels + c) * width + f], lanes) for i in matrices.kept]
                for j in matrices.kept
            ]
            columns = [times(matrices.recovery, column) for column in kept]
            for a, row in enumerate(zip(*columns, strict=True)):
                for b, tap in enumerate(times(matrices.recovery, row)):
                    taps[a, b] = tap
            for i, j in grid(size, size):
                total = vload(~out[(i * size + j) * width + f], lanes)
                for a, b in grid(TAPS, TAPS):
                    if top <= i + a < bottom and left <= j + b < right:
                        total = fma(x[corner + (i + a) * line + (j + b) * channels + c], taps[a, b], total)
                vstore(~out[(i * size + j) * width + f], total)

    return direct
