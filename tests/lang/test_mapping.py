import numpy as np
import pytest

from hidet_core import HidetValueError
from hidet_lang import grid, script
from hidet_lang.mapping import auto_map, repeat, spatial
from tests.support.kernels import run_scripted


@pytest.mark.parametrize(
    ("mapping", "visits"),
    [
        (spatial(2, 2), [[0, 10], [20, 30]]),
        (repeat(2, 2), [[0, 1], [2, 3]]),
        (repeat(1, 2) * spatial(2, 2), [[0, 10, 1, 11], [20, 30, 21, 31]]),
        (spatial(2, 2).repeat(1, 2, attrs=".u"), [[0, 1, 10, 11], [20, 21, 30, 31]]),
        (spatial(1, 2).repeat(2, 1).spatial(1, 2), [[0, 10, 20, 30], [1, 11, 21, 31]]),
        (auto_map(4, 2, workers=4), [[0, 10], [20, 30], [1, 11], [21, 31]]),
    ],
)
def test_who_visits_what_and_when(mapping, visits):
    """Each point gets 10 * its worker + how many points that worker had before. Surplus workers must stay idle."""

    def write(y):
        @script
        def kernel():
            for worker in grid(mapping.num_workers + 3):
                turn = 0
                for i, j in mapping.on(worker):
                    y[i, j] = 10 * worker + turn
                    turn += 1  # noqa: SIM113 - a script has no enumerate

        return kernel

    np.testing.assert_array_equal(run_scripted(write, [], mapping.task_shape, "int64"), visits)


def test_mappings_that_do_not_fit():
    with pytest.raises(HidetValueError, match="cannot nest"):
        spatial(2, 2) * repeat(2)
    with pytest.raises(HidetValueError, match="evenly"):
        auto_map(3, 3, workers=2)
