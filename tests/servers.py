"""Real servers for tests. `tests/conftest.py` shares two of them, `whisper_server` and `phi4_server`."""

import base64
import time

import openai

from auricle.bench.launch import launch

WHISPER = "openai/whisper-tiny"
KEY, SECOND_KEY = "sk-first-secret", "sk-second-secret"
ALLOWED_ORIGIN = "https://app.example.com"


def start(*arguments, env=None, wait=True):
    """One thread, since tiny models gain nothing from more and the client needs a core too."""
    return launch(*arguments, "--device", "cpu", env={"OMP_NUM_THREADS": "1", **(env or {})}, wait=wait)


def client_for(server, api_key=KEY, kind=openai.OpenAI):
    return kind(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=120)


def audio_part(data, format="wav"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": format}}


def asking(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "what was waited for never came"
        time.sleep(0.02)
    return result


def wait_until_idle(server):
    """Everything that requests held has been given back."""
    gauges = (
        "http_requests_in_progress",
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
        "used_bytes:queue",
        "used_bytes:spool",
    )
    wait_until(lambda: not any(map(server.metrics(KEY).__getitem__, gauges)))
