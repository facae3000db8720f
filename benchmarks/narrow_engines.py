"""The engines of `engines.py`, each made to compute in fewer bits than the model's file has."""

# ruff: noqa: PLC0415

import logging
from functools import partial

from attrs import evolve

from benchmarks.engines import HIDET, ONNXRUNTIME, Engine, Job, Loader, Session


def _hidet(job: Job, *, precision: str | None = None, dynamic: bool = False, group_size: int | None = None) -> Loader:
    from hidet.graph import PassContext, quant

    load, rules = HIDET.setup(job), quant.dynamic_int8_patterns(group_size) if dynamic else []

    def load_narrow() -> Session:
        with PassContext().set_precision(precision).add_quantize_rules(rules):
            return load()

    return load_narrow


def _onnxruntime_dynamic(job: Job) -> Loader:
    """`quantize_dynamic` at its defaults."""
    narrow = job.scratch / "dynamic.onnx"
    load = ONNXRUNTIME.setup(evolve(job, path=narrow))  # first, as it turns the telemetry off
    import onnx
    from onnxruntime.quantization import quantize_dynamic  # type: ignore[import-untyped]

    logging.disable(logging.WARNING)
    model = onnx.load(job.path)  # given a path, it would write beside it
    del model.graph.value_info[:]  # it transposes the weights of Gemm, and then trips over their stated shapes
    quantize_dynamic(model, narrow)
    return load


PER_TOKEN = Engine("hidet-per-token", partial(_hidet, dynamic=True))
IN_GROUPS = Engine("hidet-groups", partial(_hidet, dynamic=True, group_size=32))
ONNXRUNTIME_DYNAMIC = Engine("onnxruntime-int8", _onnxruntime_dynamic)
NARROW_WEIGHTS = [Engine(f"hidet-{name}", partial(_hidet, precision=name)) for name in ("float16", "bfloat16", "int8")]
