import pytest

from tests.released.harness import CurrentInstallation, Workspace, extract_fixtures, load_fixture


@pytest.fixture(scope="session")
def current():
    return CurrentInstallation()


@pytest.fixture(scope="session")
def recorded():
    """What the release reported for the files in `workspace`."""
    return load_fixture("results.json")


@pytest.fixture
def workspace(current, tmp_path):
    """A private copy of the files that the release wrote, opened by the current code."""
    with Workspace(current, extract_fixtures(tmp_path)) as workspace:
        yield workspace
