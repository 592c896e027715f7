"""Real speech and Phi-4's published files lie beside the checkout, in `../shared`, where they exist."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
SAMPLE = ROOT / "examples" / "sample.flac"
SAMPLE_TEXT = "The weather is lovely today, so we will walk to the market and buy some fresh bread."

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the recordings and files in ../shared")


def manifest():
    """Entries with `audio` (a path), `text`, `language`, `seconds`, `speaker` and `subset`."""
    entries = map(json.loads, (SHARED / "speech" / "manifest.jsonl").read_text().splitlines())
    return [{**entry, "audio": SHARED / "speech" / entry["audio"]} for entry in entries]
