"""A mutated file of any kind gives a `HidetError` or still works: no other exception, no crash and no hang."""

from tests.properties.seeds import seeds
from tests.support.processes import ROOT, Sandbox


@seeds(1, 4)
def test_a_mutated_file_is_refused_or_works(seed, tmp_path):
    count = 300 if seed else 40
    done = Sandbox(tmp_path).run("-m", "tests.properties.mutate_files", seed, count, PYTHONPATH=str(ROOT))
    assert done.stdout.count("refused") > 2 * count
