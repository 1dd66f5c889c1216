import pytest

from tests.export.servers import Ollama


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server
