"""What the rig pretends to be. A process starts with the settings in CUDA_RIG, a JSON object."""

import json
import os

from attrs import define, field, validators

VARIABLE = "CUDA_RIG"

# Multiprocessors, threads and blocks on each, and its KiB of shared memory: an A100, A10, L4 and H100.
ARCHITECTURES = {
    "sm_80": (108, 2048, 32, 164),
    "sm_86": (72, 1536, 16, 100),
    "sm_89": (58, 1536, 24, 100),
    "sm_90": (132, 2048, 32, 228),
}


@define
class Settings:
    arch: str = field(default="sm_80", validator=validators.in_(ARCHITECTURES))
    devices: int = 1
    memory: int = 4 << 30
    reverse: bool = False
    races: bool = True
    branch_limit: int = 50_000_000


settings = Settings(**json.loads(os.environ.get(VARIABLE, "{}")))
