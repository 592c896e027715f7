"""`auricle.load`: starting, sharing and ending a model."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from huggingface_hub import constants

import auricle
from auricle.models.checkpoint import Checkpoint
from tests.shared import SAMPLE

TINY = "openai/whisper-tiny"


def test_threads_share_a_model_and_closing_it_ends_its_processes():
    before = set(psutil.Process().children())
    with auricle.load(TINY) as model, ThreadPoolExecutor(4) as threads:
        (text,) = set(threads.map(lambda _: model.transcribe(SAMPLE).result().text, range(4)))
        assert "walk to the market" in text
        with pytest.raises(auricle.InvalidRequest, match="only transcribes"):
            model.chat([{"role": "user", "content": "hello"}])
        unread = model.transcribe(SAMPLE)
        assert set(psutil.Process().children()) > before
    assert set(psutil.Process().children()) <= before
    with pytest.raises(auricle.EngineError, match="closed"):
        unread.result()


def test_a_cached_model_works_offline_in_a_script_that_never_closes_it_or_imports_torch(monkeypatch):
    Checkpoint.open(TINY).weight_files()
    auricle.load(TINY).close()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = f"""
import sys, auricle, auricle.server.app
model = auricle.load({TINY!r})
print(model.transcribe({str(SAMPLE)!r}).result(), "torch" in sys.modules)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ended.stdout.endswith("fresh bread. False\n")
    assert ended.stderr == ""


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("./missing", None, "not a folder"),
        ("not a name", None, "neither a folder nor a model"),
        ("openai/whisper-tiyn", None, "check the model's name"),
        ("{folder}", None, "has no config.json"),
        ("{folder}", "{", "config.json .* cannot be read"),
        ("{folder}", json.dumps({"model_type": "bert"}), "model_type 'bert'"),
        ("{folder}", json.dumps({"model_type": "whisper"}), "lacks"),
    ],
)
def test_a_model_that_cannot_be_loaded_gets_one_sentence(tmp_path, monkeypatch, name, config, message):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if config:
        (tmp_path / "config.json").write_text(config)
    before = set(psutil.Process().children())
    with pytest.raises(auricle.SetupError, match=message) as refusal:
        auricle.load(name.format(folder=tmp_path))
    assert "\n" not in str(refusal.value)
    assert set(psutil.Process().children()) <= before


def test_whisper_refuses_a_speech_adapter(tmp_path):
    with pytest.raises(auricle.SetupError, match="Whisper takes none"):
        auricle.load(TINY, speech_adapter=str(tmp_path))
