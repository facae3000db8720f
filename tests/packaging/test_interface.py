from tests.support.api_reference import PAGE, page


def test_the_public_interface_is_as_its_snapshot_says():
    """After a deliberate change, run `python -m tests.support.api_reference`. No released name or argument may go."""
    assert page().splitlines() == PAGE.read_text().splitlines()
