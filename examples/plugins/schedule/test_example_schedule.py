import numpy as np
from example_schedule import SHORT_ROWS

import hidet
from hidet import ops
from hidet.testing import check_schedule


def test_every_candidate_matches_the_generic_kernel():
    check_schedule(SHORT_ROWS, lambda x: 2 * ops.softmax(x), [["n", 3]], largest=5000)


def test_the_tuner_measures_it(tmp_path):
    with hidet.option.context():
        hidet.option.cache_dir(tmp_path)
        compiled = hidet.compile(hidet.trace_from(ops.softmax(hidet.symbol([5000, 3]))), space=1)
    assert any("short_rows" in record.read_text() for record in tmp_path.rglob("tuning/*.json"))
    np.testing.assert_allclose(compiled(hidet.ones([5000, 3])).numpy(), 1 / 3, rtol=1e-6)
