from collections import Counter
from dataclasses import replace

import pytest

from auricle.bench.soak import Report, soak
from tests.shared import SAMPLE


def test_a_short_soak_keeps_the_promise(phi4_folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    report = soak([phi4_folder, "--dtype", "float32"], SAMPLE, requests=80, clients=4, kill_every=40)
    # So few requests are all warm-up, which says nothing of growth.
    assert set(report.faults()) <= {"memory grew in the second half"}
    assert (report.outcomes.total(), report.kills) == (80, 2)
    assert all(report.outcomes[name] for name in ("right answer", "refused as bad", "abandoned"))


@pytest.mark.parametrize(
    "change",
    [
        {"outcomes": Counter(["hung"])},
        {"outcomes": Counter(["another's answer"])},
        {"outcomes": Counter(["changed answer"])},
        {"outcomes": Counter(["unexpected 500"])},
        {"peak_bytes": 201},
        {"resting_bytes": [100, 103]},
        {"held_bytes": 1},
    ],
)
def test_each_broken_promise_fails_the_soak(change):
    sound = Report(planned_bytes=200, peak_bytes=200, resting_bytes=[100, 101])
    assert not sound.faults()
    assert len(replace(sound, **change).faults()) == 1
