"""torch's own operator samples, under `strict`."""

import pytest

from tests.torch import op_db


@pytest.mark.long
def test_many_entries_pass_none_is_wrong_and_the_table_says_so():
    outcomes = dict(op_db.sweep())
    assert not {name: detail for name, (result, detail) in outcomes.items() if result == op_db.WRONG}
    assert sum(result == op_db.PASSES for result, _ in outcomes.values()) >= 300
    assert op_db.TABLE.read_text() == op_db.page(outcomes), "run python -m tests.torch.op_db"
