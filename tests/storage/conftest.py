import pytest

from tests.support.run_directories import SweepFixture


@pytest.fixture
def sweep(tmp_path, cli):
    """Three checkpoints, of which step-1 is the best. No job has run yet."""
    return SweepFixture(tmp_path, cli)
