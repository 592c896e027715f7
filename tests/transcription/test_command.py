"""`auricle transcribe` and `auricle bench accuracy`."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from auricle.api.transcript import TranscribeOptions
from auricle.bench.accuracy import count_errors, report, transcribe_entries
from auricle.bench.manifest import read_manifest
from auricle.cli.batch import Batch
from auricle.cli.inputs import Recording, find_recordings
from auricle.cli.outputs import OutputFolder
from auricle.errors import InvalidRequest
from tests.recordings import silence
from tests.shared import SAMPLE, SAMPLE_TEXT

HEARD = "walk to the market"
COMMAND = [sys.executable, "-m", "auricle", "transcribe", "--model", "openai/whisper-tiny"]


@pytest.fixture
def batch(whisper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*paths, format="text", output_dir="out", **options):
        whisper.jobs.clear()
        recordings, options = find_recordings([*map(Path, paths)]), TranscribeOptions(**options)
        return whisper.run(
            Batch(whisper.service, recordings, options, format, output_dir and Path(output_dir)).run()
        )

    return run


def make(name, data=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(silence(1) if data is None else data)
    return name


def outputs(folder="out"):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".auricle" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text(errors="replace") for path in files}


def test_standard_input_and_a_bad_file_through_the_real_command(tmp_path):
    bad = make(tmp_path / "bad\x1b[2J.mp3", b"not audio")
    done = subprocess.run(
        [*COMMAND, bad, "-", "--format", "json"], input=SAMPLE.read_bytes(), capture_output=True
    )
    assert done.returncode == 1
    reply = json.loads(done.stdout)
    assert (reply["file"], HEARD in reply["text"]) == ("standard input", True)
    error, summary = done.stderr.decode().splitlines()
    assert "bad\\x1b[2J.mp3: The file is not audio" in error
    assert "1 transcribed, 1 failed" in summary


def test_a_terminal_gets_a_progress_bar(batch, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with (
        os.fdopen(screen, "rb", 0) as shown,
        os.fdopen(terminal, "w") as stderr,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", stderr)
        assert batch(make("a.wav"), output_dir=None)
        assert b"x real time" in shown.read(4096)


def test_stdout_keeps_the_order_of_the_files(batch, capsys):
    assert batch(SAMPLE, make("quick.wav"), output_dir=None)
    first, text, second = capsys.readouterr().out.splitlines()
    assert (first, HEARD in text, second) == (f"==> {SAMPLE} <==", True, "==> quick.wav <==")


def test_a_folder_is_mirrored_and_a_bad_file_does_not_end_it(batch, capsys):
    for name in ("in/a.wav", "in/deep/no-extension", "in/notes.TXT", "in/.hidden.wav", "in/" + "n" * 250):
        make(name)
    make("in/0-empty.wav", b"")
    assert not batch("in", "in/a.wav", "missing.wav", format="vtt")
    assert outputs() == dict.fromkeys(["a.vtt", "deep/no-extension.vtt", "n" * 200 + ".vtt"], "WEBVTT\n\n")
    assert "3 transcribed, 2 failed" in capsys.readouterr().err


def test_outputs_overwrite_nothing_but_their_own(batch):
    make("out/mine.txt", b"my notes")
    assert batch(make("x/a.wav"), make("x/a.mp3"), make("x/mine.wav"))
    assert batch(make("y/a.wav", SAMPLE.read_bytes()), make("z/a.wav"), make("out/b.txt"))
    written = outputs()
    assert len(written) == 8
    assert (written["mine.txt"], written["a.txt"], HEARD in written["a.wav.txt"]) == ("my notes", "", True)
    assert Path("out/b.txt").read_bytes() == silence(1)
    assert batch("z/a.wav", "x/a.mp3", "x/a.wav", prompt="Again.")
    assert outputs() == written


def test_resume_trusts_only_the_same_input_and_options(batch, capsys):
    def is_redone(**options):
        assert batch("a.wav", **options)
        return "already done" not in capsys.readouterr().err

    make("a.wav")
    assert [is_redone(), is_redone()] == [True, False]
    assert [is_redone(language="de"), is_redone(language="de"), is_redone()] == [True, False, True]
    assert [is_redone(format="json"), is_redone(format="verbose_json"), is_redone()] == [True, True, False]
    Path("out/a.txt").unlink()
    assert is_redone()
    shutil.copy(SAMPLE, "a.wav")
    assert is_redone()
    assert HEARD in outputs()["a.txt"]


def test_an_interrupted_write_leaves_the_old_file_and_is_not_trusted(tmp_path):
    recording = Recording(make(tmp_path / "a.wav"), Path("a.wav"))
    with OutputFolder(tmp_path / "out", "txt", "old", [recording]).claim(recording).writing() as write:
        write("whole")
    output = OutputFolder(tmp_path / "out", "txt", "new", [recording]).claim(recording)
    with pytest.raises(KeyboardInterrupt), output.writing() as write:
        write("half")
        raise KeyboardInterrupt
    assert (outputs(tmp_path / "out"), output.is_current) == ({"a.txt": "whole"}, False)
    assert len(list((tmp_path / "out" / ".auricle").iterdir())) == 1


def test_a_bad_option_ends_the_batch(batch):
    with pytest.raises(InvalidRequest, match="Cantonese"):
        batch(make("a.wav"), make("b.wav"), language="yue")


def test_errors_are_counted_after_normalising():
    assert count_errors("MISTER HALE HAD TWENTY ONE", "Mr. Hale had 21.").percent == 0
    assert count_errors("We’re\xa0here", "we're here").percent == 0
    assert count_errors("a b c d", "a x c").percent == 50
    assert count_errors("今天很好", "今天不好。", "zh").percent == 25
    assert count_errors("", "two words").inserted == 2


def test_accuracy_is_reported_by_language(whisper, tmp_path):
    make(tmp_path / "quiet.wav")
    lines = [
        {"audio": str(SAMPLE), "text": SAMPLE_TEXT, "language": "English"},
        {"audio": "quiet.wav", "text": "nicht gesagt", "language": "de"},
    ]
    path = make(tmp_path / "m.jsonl", "\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig"))
    entries = read_manifest(path)
    table = report(entries, whisper.run(transcribe_entries(whisper.service, entries, detect=False)))
    _, german, english, total = (line.split() for line in table.splitlines())
    assert german == ["de", "1", "1", "2", "0", "2", "0", "100.00"]
    assert (english[3], total[3]) == ("17", "19")
    assert float(english[-1]) < 30


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "empty"),
        ("[1]", "Line 1 .* not a JSON object"),
        ('{"audio": "m.jsonl"}', 'needs "text"'),
        ('{"audio": "gone.wav", "text": ""}', "gone.wav.*not a file"),
        ('{"audio": "m.jsonl", "text": "", "language": "xx"}', "unknown language"),
    ],
)
def test_a_bad_manifest_names_the_cause(tmp_path, line, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_manifest(make(tmp_path / "m.jsonl", line.encode()))
