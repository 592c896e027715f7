"""`auricle ask` and `auricle plan`."""

import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import auricle
from auricle.bench.full_size import PHI4_CONFIG
from auricle.cli.app import app
from auricle.sizes import GiB, parse_bytes
from tests.shared import SAMPLE


def run(*arguments, **settings):
    return subprocess.run(
        [sys.executable, "-m", "auricle", *map(str, arguments)], capture_output=True, **settings
    )


def test_ask_prints_the_librarys_answer_and_warns_of_dummy_weights(phi4_folder):
    content = [{"type": "audio", "audio": SAMPLE}, "What is said?"]
    with auricle.load(phi4_folder, load_format="dummy") as model:
        expected = model.chat([{"role": "user", "content": content}], max_tokens=9).text
    flags = ("--model", phi4_folder, "--load-format", "dummy", "--max-tokens", 9)
    ended = run("ask", "-", "What is said?", *flags, input=SAMPLE.read_bytes())
    assert (ended.returncode, ended.stdout.decode()) == (0, f"{expected}\n")
    assert b"DUMMY WEIGHTS" in ended.stderr


def test_ctrl_c_is_prompt_while_standard_input_is_silent():
    command = [sys.executable, "-m", "auricle", "transcribe", "-", "--model", "openai/whisper-tiny"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        process.stdin.write(bytes(2**20))  # More than a pipe holds: it returns once the command is reading.
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, b"")


def test_plan_needs_only_the_config_and_no_card(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PHI4_CONFIG))
    arguments = ["plan", str(tmp_path), "--device", "cuda", "--max-memory", "24GiB"]
    plan = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).output)
    assert 0.89 * 24 * GiB < sum(plan["device_parts"].values()) <= 0.9 * 24 * GiB
    assert plan["device_parts"]["weights"] == pytest.approx(9.5e9, rel=0.01)
    assert 600 < plan["longest_audio_s"] < plan["context_tokens"] / 12.5
    table = CliRunner().invoke(app, arguments).output
    assert all(row in table for row in (*plan["device_parts"], *plan["host_parts"], "longest audio"))


def test_a_wrong_flag_gets_one_line_and_no_traceback():
    ended = run("plan", "--max-memory", "lots", text=True)
    assert (ended.returncode, ended.stderr) == (
        1,
        "Error: 'lots' is not a size; write it like 8GiB or 500MB.\n",
    )


def test_help_imports_nothing_heavy():
    script = "import sys, auricle.cli; print(*{'torch', 'numpy', 'fastapi', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"\n"


@pytest.mark.parametrize(
    ("text", "num_bytes"), [("8GiB", 8 * GiB), ("1.5 gi", 3 * GiB // 2), ("500MB", 5 * 10**8), ("12", 12)]
)
def test_sizes(text, num_bytes):
    assert parse_bytes(text) == num_bytes
