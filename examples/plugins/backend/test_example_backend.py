import pytest

import hidet
from hidet.testing import BACKEND_CASES, check_backend


@pytest.mark.parametrize("case", [case for case in BACKEND_CASES if case != "saving"])
def test_it_conforms(case):
    check_backend("example_backend", case)


def test_saving_is_refused():
    """For that, give `Kernels` a `binary` method, and the back end a `load`."""
    with pytest.raises(hidet.UnsupportedError, match="cannot save"):
        check_backend("example_backend", "saving")
