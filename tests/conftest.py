import pytest

from tests import servers


@pytest.fixture(scope="session")
def phi4_folder(tmp_path_factory):
    from tests.tiny_phi4 import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("phi4"))


@pytest.fixture(scope="session")
def whisper_server():
    """Asks for a key, and allows one other origin."""
    keys = ("--api-key", servers.KEY, servers.SECOND_KEY)
    with servers.start(servers.WHISPER, *keys, "--allowed-origins", servers.ALLOWED_ORIGIN) as server:
        yield server


@pytest.fixture(scope="session")
def phi4_server(phi4_folder):
    """Asks for no key. Its tiny random model is called `phi4`."""
    with servers.start(phi4_folder, "--served-model-name", "phi4", "--max-memory", "3GiB") as server:
        yield server
