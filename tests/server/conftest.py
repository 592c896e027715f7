import pytest

from tests import servers


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="session")
def strict_server(phi4_folder, media_folder):
    """Small limits and little patience, started by the command on Phi-4's model card."""
    card = (
        f"--model {phi4_folder} --dtype auto --trust-remote-code --max-model-len 131072 --enable-lora "
        "--max-lora-rank 320 --lora-extra-vocab-size 0 --limit-mm-per-prompt audio=3,image=3 --max-loras 2 "
        f"--lora-modules speech={phi4_folder}/speech-lora vision={phi4_folder}/vision-lora"
    )
    limits = "--max-json-size 4MiB --max-spool-size 8MiB --client-timeout 2 --max-connections 32"
    media = f"--allowed-media-domains 127.0.0.1 --allowed-local-media-path {media_folder}"
    environment = {
        "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "6",
        "VLLM_MAX_AUDIO_DECODE_DURATION_S": "20",
        "VLLM_API_KEY": servers.KEY,
    }
    arguments = f"{card} {limits} {media} --served-model-name phi4 other --root-path /proxied".split()
    with servers.start(*arguments, env=environment) as server:
        yield server
