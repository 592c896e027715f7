"""The entry point, on stand-ins for vLLM's registry. `test_vllm_model.py` has the real one."""

import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from auricle.integrations.vllm_plugin import ARCHITECTURE, register
from tests.shared import ROOT

BUILT_IN = SimpleNamespace(module_name="vllm.model_executor.models.phi4mm")


def stand_in(monkeypatch, version, models):
    """Gives the list of what gets registered."""
    registered = []

    def register_model(architecture, name):
        registered.append(name)
        models[architecture] = SimpleNamespace(module_name=name.partition(":")[0])

    registry = SimpleNamespace(models=models, register_model=register_model)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version, ModelRegistry=registry))
    return registered


def test_the_entry_point_names_the_plugin():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert EntryPoint("auricle", groups["vllm.general_plugins"]["auricle"], "").load() is register


@pytest.mark.parametrize("version", ["0.31.0", "0.36.0", "0.37.1rc2.dev5+g0abc"])
def test_registers_once_by_name(monkeypatch, caplog, version):
    registered = stand_in(monkeypatch, version, {ARCHITECTURE: BUILT_IN})
    register()
    register()
    assert registered == [f"auricle.integrations.vllm_model:{ARCHITECTURE}"]
    assert not caplog.records


@pytest.mark.parametrize(
    ("version", "models"),
    [
        ("0.30.2", {ARCHITECTURE: BUILT_IN}),
        ("1.0.0", {ARCHITECTURE: BUILT_IN}),
        ("dev", {ARCHITECTURE: BUILT_IN}),
        ("0.36.0", {}),
        ("0.36.0", {ARCHITECTURE: SimpleNamespace(module_name="another.plugin")}),
    ],
)
def test_warns_and_stands_aside(monkeypatch, caplog, version, models):
    registered = stand_in(monkeypatch, version, models)
    register()
    assert not registered
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_imports_nothing_heavy():
    code = (
        "import sys, auricle.integrations.vllm_plugin; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
