"""A graph as built for one architecture, and its place in a saved file."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import Factory, asdict, define, evolve

from hidet_core.errors import UnsupportedError
from hidet_core.runtime.archive import ArchiveReader, ArchiveWriter
from hidet_core.runtime.binary import Binary, find_loader
from hidet_core.runtime.encoding import Decoder, Encoder
from hidet_core.runtime.executor import Executor
from hidet_core.runtime.plan import Bucket, Choices, Declined, Library, Plan
from hidet_core.runtime.signature import TensorSpec
from hidet_core.runtime.weights import Origin, Preparation
from hidet_core.tensor.device import Device
from hidet_core.tensor.tensor import Tensor


@define(eq=False)
class Variant:
    """`code` is a `Binary` until a run needs it loaded. `lacking` is what this machine lacks to run it, if anything.

    `weights` fit `weight_specs`, and are None until they are given. `preparation` is kept if there are parameters.
    `learned` has the choices made since the build, and is shared by the variants that share this code.
    """

    arch: str
    plan: Plan
    code: Library | Binary
    lacking: str | None
    weight_specs: tuple[TensorSpec, ...]
    weights: tuple[Tensor, ...] | None
    preparation: Preparation | None
    learned: dict[Bucket, Choices] = Factory(dict)
    declined: tuple[Declined, ...] = ()
    _loaded: Library | None = None

    def library(self) -> Library:
        """The code, which is loaded on first use."""
        if not isinstance(self.code, Binary):
            return self.code
        self._loaded = self._loaded or find_loader(self.code.backend).load(self.code)
        return self._loaded

    def executor(self, weights: Sequence[Tensor], device: Device) -> Executor:
        """What runs the plan on these weights."""
        return Executor(self.plan, self.library(), weights, device, self.learned)

    def binary(self) -> Binary:
        """The code, in the form in which it is saved."""
        return self.code if isinstance(self.code, Binary) else binary_of(self.code)

    def bound(
        self, values: Mapping[str, Tensor], device: Device, threads: int, reuse: Sequence[Tensor | None] = ()
    ) -> "Variant":
        """A variant that shares this one's code, with the weights that follow from these parameters."""
        if self.preparation is None:
            return evolve(self)
        if self.lacking is not None:
            raise UnsupportedError(f"to bind the parameters for {self.arch}, this machine lacks {self.lacking}")
        weights = self.preparation.run(self.preparation.sources(values), self.library(), device, threads, reuse)
        return evolve(self, weights=tuple(weights))


def binary_of(library: Library) -> Binary:
    """A back end's code, in the form in which it is saved."""
    if not hasattr(library, "binary"):
        raise UnsupportedError(f"the back end cannot save its code: its {type(library).__name__} has no binary()")
    binary: Binary = library.binary()
    return binary


def write_binary(archive: ArchiveWriter, binary: Binary, *, source: bool) -> dict[str, Any]:
    def stored(files: Mapping[str, bytes]) -> dict[str, str]:
        return {name: archive.add(name, data) for name, data in files.items()}

    return {
        **{key: getattr(binary, key) for key in ("backend", "arch", "requires", "rank")},
        "details": dict(binary.details),
        "files": stored(binary.files),
        "sources": stored(binary.sources if source else {}),
    }


def read_binary(archive: ArchiveReader, record: dict[str, Any]) -> Binary:
    def stored(names: Mapping[str, str]) -> dict[str, bytes]:
        if strays := [name for name in names if "/" in name or "\\" in name or name.startswith(".")]:
            raise ValueError(f"the file {strays[0]!r} would lie outside its folder")
        return {name: archive.file(member) for name, member in names.items()}

    return Binary(
        **{key: record[key] for key in ("backend", "arch", "rank", "details")},
        requires=tuple(record["requires"]),
        files=stored(record["files"]),
        sources=stored(record["sources"]),
    )


def write_variant(
    archive: ArchiveWriter, variant: Variant, *, weights: bool, source: bool, learned: bool = False
) -> dict[str, Any]:
    """Add a variant's members to `archive`, and return its record for the manifest."""
    encoder, preparation = Encoder(), variant.preparation
    plan = evolve(variant.plan, table={**variant.plan.table, **variant.learned}) if learned else variant.plan
    record = {
        "code": write_binary(archive, variant.binary(), source=source),
        "expressions": encoder.expressions,
        "plan": encoder.plan(plan),
        "weight_specs": list(map(encoder.spec, variant.weight_specs)),
        "weights": list(map(archive.add_tensor, variant.weights)) if weights and variant.weights is not None else None,
    }
    if variant.declined:
        record["declined"] = list(map(asdict, variant.declined))
    if preparation is not None:
        record["preparation"] = {
            "plan": encoder.plan(preparation.plan),
            "given": [None if x is None else archive.add_tensor(x) for x in preparation.given],
            "literals": list(map(archive.add_tensor, preparation.literals)),
            "picks": [pick if isinstance(pick, int) else archive.add_tensor(pick) for pick in preparation.picks],
            "origins": [origin and [origin.work, *origin.parameters] for origin in preparation.origins],
        }
    return record


def read_variant(archive: ArchiveReader, record: dict[str, Any]) -> Variant:
    """The variant that `write_variant` described by `record`."""
    decoder, binary = Decoder(record["expressions"]), read_binary(archive, record["code"])
    preparation = None
    if work := record.get("preparation"):
        preparation = Preparation(
            decoder.plan(work["plan"]),
            tuple(None if x is None else archive.tensor(x) for x in work["given"]),
            tuple(map(archive.tensor, work["literals"])),
            tuple(pick if isinstance(pick, int) else archive.tensor(pick) for pick in work["picks"]),
            tuple(x and Origin(x[0], tuple(x[1:])) for x in work.get("origins", [None] * len(work["picks"]))),
        )
    specs = tuple(map(decoder.spec, record["weight_specs"]))
    weights = None if record["weights"] is None else tuple(map(archive.tensor, record["weights"]))
    lacking = find_loader(binary.backend).lacking(binary)
    plan, declined = (
        decoder.plan(record["plan"]),
        tuple(Declined(x["composite"], tuple(x["sources"]), x["reason"]) for x in record.get("declined", ())),
    )
    return Variant(binary.arch, plan, binary, lacking, specs, weights if specs else (), preparation, declined=declined)
