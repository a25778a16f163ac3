import pytest

from speedrun.bundle.checks import one_examiner


@pytest.fixture(autouse=True, scope="module")
def examiner():
    with one_examiner():
        yield
