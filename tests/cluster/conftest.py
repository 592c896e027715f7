import pytest
import yaml

from tests.shared import ROOT


@pytest.fixture
def ray_service():
    return yaml.safe_load((ROOT / "deploy" / "rayservice.yaml").read_text())["spec"]


@pytest.fixture
def serve_config(ray_service):
    return yaml.safe_load(ray_service["serveConfigV2"])
