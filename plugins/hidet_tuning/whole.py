"""Timing several builds of one graph against each other, step by step."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

from hidet_core.build.backend import Backend
from hidet_core.errors import BuildError
from hidet_core.ir.target import Target
from hidet_core.runtime.encoding import Encoder
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.device import Device
from hidet_offload.pattern_table import find_table
from hidet_tuning.records import digest
from hidet_tuning.samples import Sizes, find_probes
from hidet_tuning.session import Lab, open_lab
from hidet_tuning.settings import Search
from hidet_tuning.trial import Trial

_SECONDS_A_COMPARISON = 8.0


def _identity(variant: Variant) -> str:
    encoder, binary = Encoder(), variant.binary()
    code = [hashlib.sha256(text).hexdigest() for text in (binary.sources or binary.files).values()]
    libraries = sorted({step.call.library for step in variant.plan.steps if step.call})
    versions = [str(getattr(find_table(name)[0].library(), "__version__", "")) for name in libraries]
    return digest([encoder.plan(variant.plan), encoder.expressions, code, versions])


def _time_steps(lab: Lab, search: Search, variants: Sequence[Variant]) -> list[list[float]]:
    """Where sizes are free, each probe counts alike: its seconds are scaled to make the first plan's totals equal."""
    probes, identities = find_probes(variants[0].plan, search.typical_sizes).timed, list(map(_identity, variants))
    files = cache(lambda: [lab.file_of(lab.with_weights(variant)) for variant in variants])

    def prepare(sizes: Sizes) -> Trial:
        (first, *others), seconds = files(), _SECONDS_A_COMPARISON / len(probes)
        return Trial(
            kind="compare", file=first, others=others, sizes=sizes, threads=lab.threads, entrants=[], seconds=seconds
        )

    measured = []
    for sizes in probes:
        subject = {"trial": "compare", "plans": identities, "sizes": sizes}
        result = lab.result(subject, f"{len(variants)} placements of a graph", partial(prepare, sizes))
        if result.steps is None:
            reason = result.obstacle or result.fault
            raise BuildError(f"cannot time the graph with and without its libraries: {reason}; use search space 0")
        measured.append(result.steps)
    totals = np.array([sum(steps[0]) for steps in measured]) + np.finfo(float).tiny
    scales = totals.mean() / totals / len(probes)
    return [np.dot(scales, side).tolist() for side in zip(*measured, strict=True)]


@contextmanager
def step_timer(
    backend: Backend, target: Target, device: Device, search: Search
) -> Iterator[Callable[[Sequence[Variant]], list[list[float]]]]:
    """A function from variants to the seconds of each one's steps."""
    with open_lab(backend, target, device, search) as lab:
        yield partial(_time_steps, lab, search)
