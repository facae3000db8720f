from tests.support.api_reference import SNAPSHOT, snapshot


def test_the_public_interface_is_as_its_snapshot_says():
    """After a deliberate change, run `python -m tests.support.api_reference`."""
    assert snapshot().splitlines() == SNAPSHOT.read_text().splitlines()
