"""A mutated file of any kind gives a `HidetError` or still works: no other exception, no crash and no hang."""

import pytest

from tests.formats.make import KINDS
from tests.properties.seeds import seeds
from tests.support.processes import ROOT, Sandbox


@seeds(1, 6)
@pytest.mark.parametrize("kind", [kind.name for kind in KINDS])
def test_a_mutated_file_is_refused_or_works(kind, seed, tmp_path):
    count = 200 if seed else 20
    done = Sandbox(tmp_path).run("-m", "tests.properties.mutate_files", kind, seed, count, PYTHONPATH=str(ROOT))
    assert done.stdout.count("refused") > count / 3
