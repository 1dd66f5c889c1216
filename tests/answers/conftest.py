import pytest

from tests.answers import jobs
from tests.projects import Project


@pytest.fixture(scope="session")
def router(once):
    """A finished run from labelled chats alone. Tests must not change it."""
    return Project(once("routing", lambda folder: jobs.routing(folder).build()))


@pytest.fixture(scope="session")
def extractor(once):
    return Project(once("extraction", lambda folder: jobs.extraction(folder).build()))
