"""The docs' examples run as written, but on tiny models. Those that cannot run here are at least parsed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer.main

import auricle
from auricle.cli.app import app
from tests import recordings, servers, tiny_phi4
from tests.shared import ROOT, SAMPLE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples" / "README.md"]
PHI4 = "microsoft/Phi-4-multimodal-instruct"
DOCUMENTED_URL = "http://127.0.0.1:8000"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(prefix):
    """Shell commands that start with `prefix`, each with its continued lines or its here-document."""
    pattern = rf"^(?:\$ )?(?:scripts/)?({prefix}(?:.*<<EOF\n(?s:.*?)\nEOF|(?:.*\\\n)*.*))"
    found = (
        command
        for page in PAGES
        for block in blocks(page, "(?:sh|console)")
        for command in re.findall(pattern, block, re.MULTILINE)
    )
    return list(dict.fromkeys(found))


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A working directory with the files that the examples name."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "lectures").mkdir()
    for name in ("talk.m4a", "call.wav", "lectures/first.flac"):
        shutil.copy(SAMPLE, tmp_path / name)
    (tmp_path / "talk.pcm").write_bytes((recordings.read(SAMPLE, 24_000) * 32_000).astype("<i2").tobytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def run_shell(command):
    ended = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.parametrize("command", commands("auricle "))
def test_every_command_is_understood(command):
    words = shlex.split(command.replace("\\\n", " ").partition(" < ")[0], comments=True)[1:]
    parser = typer.main.get_command(app)
    while hasattr(parser, "commands"):
        parser = parser.commands[words.pop(0)]
    assert parser.make_context(parser.name, words).params


@pytest.mark.parametrize("command", commands("auricle (?:transcribe|ask|plan) "))
def test_commands_run(desk, phi4_folder, command):
    command = re.sub(r" +#.*| --model \S+", "", command).replace(PHI4, str(phi4_folder))
    command += {
        "transcribe": f" --model {servers.WHISPER}",
        "ask": f" --model {phi4_folder} --max-model-len 256",
        "plan": "",
    }[command.split()[1]]
    output = run_shell(command) + "".join(path.read_text() for path in desk.glob("subs/*.srt"))
    assert "market" in output if "transcribe" in command else output.strip()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("command", commands("curl "))
def test_requests_are_answered(desk, whisper_server, phi4_server, command):
    is_chat = "/chat/" in command
    command = command.replace(DOCUMENTED_URL, (phi4_server if is_chat else whisper_server).url)
    command = command.replace("curl ", f"curl --fail -H 'Authorization: Bearer {servers.KEY}' ", 1)
    assert ("audio_tokens" if is_chat else "market") in run_shell(command)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(desk, phi4_folder, whisper_server, page, capsys):
    """A page's blocks share their names, and are given those that its text says the reader has."""
    names = {"__name__": "example", "auricle": auricle, "torch": torch, "samples": recordings.read(SAMPLE)}
    names["MyEncoder"] = lambda: torch.nn.Linear(80, 80)
    if page.name == "accelerate.md":
        names["model"] = tiny_phi4.native_model(phi4_folder)
    stand_ins = {
        PHI4: str(phi4_folder),
        DOCUMENTED_URL: whisper_server.url,
        "your key, or anything": servers.KEY,
        "layers=[0, 23]": "layers=[0, 1]",
    }
    for block in blocks(page, "python"):
        for written, tiny in stand_ins.items():
            block = block.replace(written, tiny)
        exec(block, names)
        if "print(" in block:
            assert capsys.readouterr().out.strip()
    names.get("test_memory", lambda: None)()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                target
            )
