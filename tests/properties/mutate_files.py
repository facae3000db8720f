"""Open mutated saved files of each kind: `python -m tests.properties.mutate_files SEED COUNT`, in an empty folder.

It is a program of its own, so that a crash or a hang ends only that. It prints what each mutation did.
"""

import faulthandler
import json
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import hidet
from hidet_core import HidetError, optimize
from tests.formats.make import KINDS, file_of
from tests.formats.test_formats import COMPILED
from tests.support.archives import edit_manifest, members

_CPU_SECONDS_EACH = 20
_ODD_VALUES = [None, True, -1, 0, 1, 7, 2**31, 2**64, 0.5, "", "x", "../x", "float64", [], [0], [[]], {}, {"row": 0}]


def damaged(rng, data):
    """What a disk, a network or an editor does to a file."""
    # The zip directory, at the end, is the part that no checksum covers.
    start = rng.randrange(len(data)) if rng.random() < 0.5 else len(data) - rng.randint(1, min(700, len(data)))
    end = start + rng.choice([1, 1, 4, 64])
    before, part, after = data[:start], data[start:end], data[end:]
    flipped = bytes([part[0] ^ 1 << rng.randrange(8)]) + part[1:]
    middle = rng.choice(
        [flipped, flipped, rng.randbytes(len(part)), b"\xff" * len(part), bytes(len(part)), b"", part * 2]
    )
    return before if rng.random() < 0.1 else before + middle + after


def _places(record, path=()):
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        yield (*path, key)
        if isinstance(value, dict | list):
            yield from _places(value, (*path, key))


def _misstate(rng, place, manifest):
    """What a faulty writer does: one field is wrong or missing, and the checksums agree."""
    *path, key = place
    for step in path:
        manifest = manifest[step]
    if rng.random() < 0.15:
        del manifest[key]
    else:
        manifest[key] = rng.choice(_ODD_VALUES)
        print("  now", manifest[key], flush=True)


def _fields(original):
    """The places in the manifest, grouped so that long lists do not crowd out the other fields."""
    groups = {}
    for place in _places(json.loads(members(original)["manifest.json"])):
        groups.setdefault(tuple(key for key in place if isinstance(key, str)), []).append(place)
    return list(groups.values())


def try_mutants(kind, seed, count):
    name, original = kind.name, file_of(kind)
    rng, fields, path = random.Random(f"{name} {seed}"), _fields(original), Path("mutant")
    load, check = COMPILED.get(name, (hidet.FlowGraph.load, None))
    text = check or str(load(original))
    for number in range(int(count) // (1 if check else 4)):
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_EACH)
        path.unlink(missing_ok=True)  # what was loaded from it still maps it
        if is_damaged := number % 2:
            print(name, number, "damaged", flush=True)
            path.write_bytes(damaged(rng, original.read_bytes()))
        else:
            print(name, number, place := rng.choice(rng.choice(fields)), flush=True)
            edit_manifest(shutil.copyfile(original, path), lambda manifest: _misstate(rng, place, manifest))
        try:
            loaded = load(path.absolute())
            if not (is_damaged or check):
                optimize(loaded)  # code is trusted as a program is, and is not run; but a flow graph holds none
        except HidetError:
            print("  refused")
            continue
        if is_damaged and check:  # the damage was to bytes that mean nothing
            check(loaded)
        elif is_damaged:
            assert str(loaded) == text


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    for kind in KINDS:
        try_mutants(kind, *sys.argv[1:])
