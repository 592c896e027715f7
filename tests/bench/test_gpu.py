import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from auricle.bench import gpu
from auricle.bench.full_size import phi4_spec, whisper_spec
from auricle.bench.gpu_limits import Ceilings
from auricle.bench.gpu_setup import Result
from auricle.cli.app import app
from auricle.errors import SetupError


def test_the_limits_at_full_size_are_those_in_the_docs():
    h100, phi4 = Ceilings(790e12, 3.0e12), phi4_spec()
    assert h100.encoder_s(phi4, [7500]) == pytest.approx(10e-3, rel=0.02)
    assert h100.encoder_s(phi4, [63]) == pytest.approx(0.3e-3, rel=0.02)
    assert h100.token_s(phi4) == pytest.approx(2.6e-3, rel=0.02)
    assert h100.chat_s(phi4, 7500, 11, 1) == pytest.approx(85e-3, rel=0.02)
    assert 10 / h100.chat_s(phi4, 125, 11, 40) == pytest.approx(5200, rel=0.02)
    assert 30 / h100.piece_s(whisper_spec(), 100) == pytest.approx(7500, rel=0.02)


def test_every_row_runs_at_a_tiny_size_beside_its_peer(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plot = tmp_path / "sweep.svg"
    ran = CliRunner().invoke(
        app, ["bench", "gpu", "--tiny", "--json", "--plot", str(plot)], catch_exceptions=False
    )
    measured = [result for result in json.loads(ran.stdout)["results"] if result["value"] is not None]

    def rows_of(runner):
        return {result["row"] for result in measured if result["runner"] == runner}

    assert rows_of("auricle") == set(gpu.ROWS)
    assert rows_of("transformers") == set(gpu.ROWS) - {"gap", "first-token-http", "throughput-http"}
    assert rows_of("auricle.accelerate") == {"encoder-600s", "encoder-5s", "encoder-batch", "sweep"}
    assert all(result["limit"] > 0 for result in measured if result["row"] != "gap")
    assert "transformers" in plot.read_text()


def test_one_row_alone_prints_as_a_table():
    ran = CliRunner().invoke(app, ["bench", "gpu", "encoder-5s", "--tiny"], catch_exceptions=False)
    assert [line.split(" | ")[0] for line in ran.stdout.splitlines() if "transformers |" in line] == [
        "| encoder-5s"
    ]


def test_faster_means_less_time_but_more_audio():
    assert Result("token", "auricle", 2.0).speed_over(8.0) == 4
    assert Result("whisper", "auricle", 2.0, "s of audio a second").speed_over(8.0) == 0.25


def test_an_unknown_row_and_a_missing_gpu_are_named(monkeypatch):
    with pytest.raises(SetupError, match=r"no row 'decoder'.*encoder-600s"):
        gpu.run(["decoder"], tiny=True, vllm_source=None, on_result=print)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SetupError, match="finds no GPU"):
        gpu.run([], tiny=False, vllm_source=None, on_result=print)


def test_the_engines_rows_need_neither_the_server_nor_the_audio_decoder():
    code = "import sys; sys.modules.update(av=None, fastapi=None); import auricle.bench.gpu, auricle.cli.app"
    subprocess.run([sys.executable, "-c", code + ", auricle.engine.loop"], check=True)
