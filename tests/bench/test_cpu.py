"""`auricle bench cpu`, with the real server and the real peer."""

import json

import pytest
from typer.testing import CliRunner

from auricle.bench import cpu
from auricle.cli.app import app
from auricle.errors import SetupError
from tests.shared import SAMPLE, SAMPLE_TEXT


@pytest.fixture
def manifest(tmp_path):
    path = tmp_path / "manifest.jsonl"
    path.write_text(2 * (json.dumps({"audio": str(SAMPLE), "text": SAMPLE_TEXT, "language": "en"}) + "\n"))
    return str(path)


def test_every_row_is_measured_for_both_sides(manifest, monkeypatch):
    monkeypatch.setattr(cpu, "STARTS", 1)
    arguments = ["bench", "cpu", manifest, "--model", "openai/whisper-tiny", "--clips", "1"]
    lines = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.splitlines()
    rows = {line[:48]: [float(figure) for figure in line[48:].split()[:2]] for line in lines[1:]}
    assert len(rows) == 10
    for name, figures in rows.items():
        assert len(figures) == 2
        assert max(figures) < 40 if "error rate" in name else min(figures) > 0


def test_only_whisper_has_a_peer(manifest, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "phi4mm"}')
    with pytest.raises(SetupError, match="only Whisper"):
        CliRunner().invoke(app, ["bench", "cpu", manifest, "--model", str(tmp_path)], catch_exceptions=False)
