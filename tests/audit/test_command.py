import json
import sys

import pytest
from typer.testing import CliRunner

from auricle.cli.app import app

TARGET = """
from __future__ import annotations
from dataclasses import dataclass
import torch
from audit_neighbour import WIDTH
print("loading")

@dataclass
class Settings:
    keep: bool

class Model(torch.nn.Linear):
    def forward(self, x):
        print("calling")
        y = super().forward(x)
        self.cache = {"[bold]": y} if self.settings.keep else {}
        return y

def clean(size, keep=False):
    model = Model(WIDTH, WIDTH)
    model.settings = Settings(keep)
    return model, torch.ones(size, WIDTH)

def leaky(size): return clean(size, keep=True)
def alone(size): return torch.nn.Sequential()
def mismatched(size): return torch.nn.Linear(3, 3), torch.ones(size, 4)
def idle(size): return torch.nn.Identity(), torch.ones(size)
def exits(size): raise SystemExit(0)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "audit_neighbour.py").write_text("WIDTH = 256")
    (tmp_path / "target.py").write_text(TARGET)
    (tmp_path / "broken.py").write_text("def f(:")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: CliRunner().invoke(app, ["audit", *line.split()])


def test_a_leak_in_the_table(run):
    result = run("target.py:leaky --sizes 1024,4096,10240")
    assert result.exit_code == 1
    assert "Peak on cpu: linear" in result.stdout
    assert "module.cache['[bold]']: grows with size, does not pile up" in result.stdout
    assert "10.0 MiB at 10,240" in result.stdout
    assert "made by addmm at target.py:15" in result.stdout


@pytest.mark.parametrize("tensors", ["", "--real"])
def test_json_is_all_that_is_printed(run, tensors):
    result = run(f"target.py:clean --sizes 10,20 --json --budget 1MiB {tensors}")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["clean"], report["retained"]) == (0, True, [])
    assert [peak["peak_bytes"] for peak in report["devices"][0]["peaks"]] == [10_240, 20_480]
    assert report["budget"]["largest_size"] == 1024
    assert "loading" in result.stderr


def test_an_exceeded_budget(run):
    result = run("target.py:clean --sizes 1000,2000 --budget 1MiB")
    assert result.exit_code == 1
    assert "the largest size that fits is 1,024" in result.stdout


@pytest.mark.parametrize("function", ["clean", "idle"])
def test_the_plot_is_saved(run, tmp_path, function):
    assert run(f"target.py:{function} --sizes 10,20 --plot memory.svg").exit_code == 0
    assert f"target.py:{function}" in (tmp_path / "memory.svg").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("target.py --sizes 1,2", "FILE.py:FUNCTION"),
        ("absent.py:f --sizes 1,2", "no file absent.py"),
        ("broken.py:f --sizes 1,2", "SyntaxError"),
        ("target.py:absent --sizes 1,2", "no function 'absent'"),
        ("target.py:alone --sizes 1,2", "must return (module, args)"),
        ("target.py:exits --sizes 1,2", "SystemExit"),
        ("target.py:mismatched --sizes 1,2", "The call at size 1 raised RuntimeError"),
        ("target.py:clean --sizes 1,x", "whole numbers"),
        ("target.py:clean --sizes 0,5", "above 0"),
        ("target.py:clean --sizes 1,2 --budget lots", "'lots' is not a size"),
        ("target.py:clean --sizes 1,2 --plot memory.doc", ".png"),
        ("target.py:clean --sizes 1,2 --plot absent/memory.png", "no folder absent"),
    ],
)
def test_a_wrong_call(run, line, cause):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
