import pytest

from tests.raydeploy.api.dialects.scripted import ScriptedServer


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("scripted")) as running:
        yield running


@pytest.fixture
def api(scripted_server):
    scripted_server.reset()
    return scripted_server
