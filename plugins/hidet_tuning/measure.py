"""Carrying out a trial. This runs code that nobody has checked yet, so it belongs in a process that may die."""

import time
from collections.abc import Callable, Sequence
from ctypes import c_double
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np
from attrs import frozen

from hidet_core.errors import HidetIndexError, HidetValueError
from hidet_core.ir.semantics import Array
from hidet_core.runtime import interleaved, runs_per_round, select_kernels
from hidet_core.runtime.plan import Choices, bucket_of
from hidet_core.runtime.signature import TensorSpec
from hidet_core.tensor.creation import from_numpy
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import Storage
from hidet_core.tensor.tensor import Tensor
from hidet_tuning.inputs import difference, finite_share, random_inputs, tolerance
from hidet_tuning.samples import Sizes, bytes_at, shape_at
from hidet_tuning.trial import Result, Trial, read_trial_file

# Called before any entrant runs, with the seconds after which it has hung.
Starting: TypeAlias = Callable[[float], object]

_BAD_DATA = (HidetIndexError, HidetValueError)
_NO_INPUTS = Result(obstacle="the default gives no finite result on any of the random inputs")
_POISON, _FENCE_BYTES = 0xFF, 4096  # all ones are a NaN in every float type
_HOPELESS = 20  # times the default's time
_ROUNDS_ALONE, _ROUNDS_IN_PLACE = (3, 50), (9, 41)
_SETTLING_SECONDS = 0.02  # plans may use different threads, which spin for a while after a run


class _Fenced:
    """Poisoned memory for an output, so that an element left unwritten shows, and so does a store beside it."""

    def __init__(self, spec: TensorSpec, sizes: Sizes, device: Device) -> None:
        nbytes = bytes_at([spec], sizes)
        self._block = from_numpy(np.full(nbytes + 2 * _FENCE_BYTES, _POISON, np.uint8)).to(device=device)
        whole = self._block.storage
        assert whole is not None
        inner = Storage(device, whole.address + _FENCE_BYTES, nbytes, whole.owner)
        self.tensor = Tensor(shape_at(spec, sizes), spec.dtype, device, inner)

    def read(self) -> Array | None:
        """The output, or None if a fence is broken."""
        before, inside, after = np.split(self._block.cpu().numpy(), [_FENCE_BYTES, -_FENCE_BYTES])
        if (before != _POISON).any() or (after != _POISON).any():
            return None
        return inside.view(self.tensor.dtype.numpy).reshape(self.tensor.shape)  # type: ignore[arg-type]


@frozen
class _Baseline:
    """Inputs, what the default makes of them, and the seconds that it all took."""

    inputs: list[Tensor]
    outputs: list[Array]
    elapsed: float


def _rounds(seconds: float, per_round: float, limits: tuple[int, int]) -> int:
    return int(np.clip(seconds / max(per_round, 1e-9), *limits))


class _Stand:
    """A trial's file, loaded. Trials come file by file, so the default's results are worked out once for all."""

    def __init__(self, file: str) -> None:
        variant, self._device = read_trial_file(file)
        self._plan = variant.plan
        self._executor = variant.executor(self._placed(variant.weights or ()), self._device)
        self._baselines: dict[object, _Baseline | None] = {}

    def _placed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(device=self._device) for tensor in tensors]

    def _fenced(self, trial: Trial) -> list[_Fenced]:
        return [_Fenced(spec, trial.sizes, self._device) for spec in self._plan.signature.outputs]

    def _run(self, trial: Trial, inputs: list[Tensor], outputs: list[_Fenced], choices: Choices) -> list[float]:
        seconds = (c_double * 1)()
        self._executor.run([*inputs, *(y.tensor for y in outputs)], trial.threads, seconds=seconds, choices=choices)
        return list(seconds)

    def _baseline(self, trial: Trial) -> _Baseline | None:
        """On the first inputs that give finite results, or else on those that give the most."""
        marker, *specs = self._plan.signature.inputs[: -len(self._plan.signature.outputs)]
        empty = from_numpy(np.empty(shape_at(marker, trial.sizes), marker.dtype.numpy))
        best, best_share = None, 0.0
        for values in random_inputs(specs, trial.sizes):
            inputs, fenced, start = self._placed([empty, *values]), self._fenced(trial), time.monotonic()
            try:
                self._run(trial, inputs, fenced, (0,))
            except _BAD_DATA:
                continue
            outputs = [output for y in fenced if (output := y.read()) is not None]
            if len(outputs) == len(fenced) and (share := finite_share(outputs)) > best_share:
                best, best_share = _Baseline(inputs, outputs, time.monotonic() - start), share
            if best_share == 1:
                break
        return best

    def alone(self, trial: Trial, starting: Starting) -> Result:
        if (key := (trial.threads, *trial.sizes.items())) not in self._baselines:
            self._baselines[key] = self._baseline(trial)
        if (baseline := self._baselines[key]) is None:
            return _NO_INPUTS
        [[number]], [step], fenced = trial.entrants, self._plan.steps, self._fenced(trial)
        timer = partial(self._run, trial, baseline.inputs, fenced)

        starting(trial.patience + 2 * _HOPELESS * baseline.elapsed)
        try:
            [first] = timer((number,))
        except _BAD_DATA as error:
            return Result(fault=f"it fails where the default does not: {error}")
        exact, allowed = True, tolerance(step.inputs + step.outputs)
        for y, expected in zip(fenced, baseline.outputs, strict=True):
            if (found := y.read()) is None:
                return Result(fault="it stores outside its output")
            if found.tobytes() != expected.tobytes():
                exact = False
                if fault := difference(found, expected, allowed):
                    return Result(fault=fault)
        if trial.kind == "check":
            return Result(exact=exact)

        [usual] = timer((0,))
        if first > max(_HOPELESS * usual, trial.seconds):
            return Result(exact=exact, seconds=first, default_seconds=usual)
        rounds = _rounds(trial.seconds, first + usual, _ROUNDS_ALONE)
        starting(trial.patience + _HOPELESS * rounds * (first + usual))
        usual, own = np.median(interleaved(timer, [(0,), (number,)], rounds), axis=(1, 2)).tolist()
        return Result(exact=exact, seconds=own, default_seconds=usual)

    def rehearsal(self, trial: Trial) -> tuple[Callable[[Choices], Sequence[float]], float] | None:
        """A way to time the whole plan, on the first inputs that it accepts; and the seconds of a run."""
        for values in random_inputs(self._plan.signature.inputs, trial.sizes):
            dry_run = partial(self._executor.dry_run, self._placed(values), trial.threads)
            try:
                dry_run(self._plan.defaults)
            except _BAD_DATA:
                continue
            start = time.monotonic()
            dry_run(self._plan.defaults)
            return lambda choices, run=dry_run: run(choices)[1], time.monotonic() - start
        return None

    def in_place(self, trial: Trial, starting: Starting) -> Result:
        if (rehearsal := self.rehearsal(trial)) is None:
            return _NO_INPUTS
        run, elapsed = rehearsal

        def timer(choices: Choices) -> Sequence[float]:
            starting(trial.patience + _HOPELESS * elapsed)
            return run(choices)

        rounds = _rounds(trial.seconds, elapsed * runs_per_round(trial.entrants), _ROUNDS_IN_PLACE)
        try:
            return Result(choices=list(select_kernels(self._plan, trial.entrants, timer, rounds)))
        except _BAD_DATA as error:
            return Result(fault=f"it fails where the default does not: {error}")

    def usual_choices(self, trial: Trial) -> Choices:
        bucket = bucket_of(trial.sizes[symbol.name] for symbol in self._plan.signature.symbols)
        return self._plan.table.get(bucket, self._plan.defaults)


def _compare(trial: Trial, starting: Starting) -> Result:
    stands = [_Stand(file) for file in (trial.file, *trial.others)]
    rehearsals = [rehearsal for stand in stands if (rehearsal := stand.rehearsal(trial))]
    if len(rehearsals) < len(stands):
        return _NO_INPUTS
    runs = [partial(run, stand.usual_choices(trial)) for stand, (run, _) in zip(stands, rehearsals, strict=True)]
    per_round = sum(_SETTLING_SECONDS + 2 * elapsed for _, elapsed in rehearsals)
    samples: list[list[Sequence[float]]] = [[] for _ in runs]
    for turn in range(_rounds(trial.seconds, per_round, _ROUNDS_IN_PLACE)):
        starting(trial.patience + _HOPELESS * per_round)
        for side in np.roll(range(len(runs)), turn):
            time.sleep(_SETTLING_SECONDS)
            runs[side]()
            samples[side].append(runs[side]())
    return Result(steps=[np.median(own, axis=0).tolist() for own in samples])


_stand = lru_cache(maxsize=1)(_Stand)


def measure(trial: Trial, starting: Starting) -> Result:
    if trial.kind == "compare":
        return _compare(trial, starting)
    stand = _stand(trial.file)
    return stand.in_place(trial, starting) if trial.kind == "race" else stand.alone(trial, starting)
