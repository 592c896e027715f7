import json
import re
from dataclasses import replace

import pytest

from auricle.bench.full_size import PHI4_CONFIG, phi4_spec
from auricle.bench.gpu_setup import Workload
from auricle.engine.capacity import capacity_of
from auricle.engine.planner import make_plan
from auricle.errors import SetupError
from auricle.hardware import Hardware
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import read_spec
from auricle.ops.layout import pages_for
from auricle.options import EngineOptions, Limits
from auricle.sizes import GiB, MiB, parse_bytes

CPU = Hardware("cpu", "CPU", 24 * GiB, 24 * GiB, 24 * GiB, 2, True, 384 * MiB)
GPU = Hardware("cuda:0", "GPU", 80 * GiB, 79 * GiB, 128 * GiB, 16, True, 3 * GiB)


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    (folder / "config.json").write_text(json.dumps(PHI4_CONFIG))
    names = {"phi4": str(folder), "whisper": "openai/whisper-tiny"}
    return {name: read_spec(Checkpoint.open(model), EngineOptions()) for name, model in names.items()}


def plan_for(spec, hardware, **options):
    return make_plan(spec, hardware, EngineOptions(**options), Limits())


@pytest.mark.parametrize("model", ["phi4", "whisper"])
@pytest.mark.parametrize(("hardware", "share"), [(CPU, None), (GPU, None), (GPU, 0.9), (GPU, 0.37)])
def test_the_smallest_budget_named_works_and_every_larger_one_is_kept_to(specs, model, hardware, share):
    def plan_within(num_bytes):
        return plan_for(specs[model], hardware, max_memory_bytes=num_bytes, gpu_memory_utilization=share)

    with pytest.raises(SetupError, match="smallest budget") as refusal:
        plan_within(100 * MiB)
    smallest = parse_bytes(re.search(r"--max-memory (\w+)", str(refusal.value))[1])
    with pytest.raises(SetupError):
        plan_within(smallest - 2 * MiB)
    geometry = specs[model].geometry
    for budget in (int(smallest * 1.07**power) for power in range(30)):
        plan = plan_within(budget)
        assert plan.limited_bytes <= min(budget * (share or 1), hardware.free_bytes)
        # What the scheduler relies on.
        assert plan.num_pages >= pages_for(plan.context_tokens) + geometry.cross_pages
        assert plan.step.tokens - plan.step.sequences >= min(geometry.window_rows, geometry.context_tokens)
        assert plan.step.encoder_rows >= geometry.window_rows


@pytest.mark.parametrize("card_gib", [24, 12])
def test_the_advisorys_clip_fits_on_its_card_and_on_half_of_it(specs, card_gib):
    plan = plan_for(specs["phi4"], GPU, max_memory_bytes=card_gib * GiB, gpu_memory_utilization=0.9)
    assert capacity_of(plan, specs["phi4"].geometry, Limits()).longest_audio_s >= 600


def test_the_context_is_the_models_unless_the_pool_or_the_operator_wants_less(specs):
    assert plan_for(specs["phi4"], GPU).context_tokens == 131_072
    assert plan_for(specs["phi4"], GPU, max_model_len=5000).context_tokens == 5000
    assert plan_for(specs["whisper"], GPU, max_model_len=131_072).context_tokens == 448
    shrunk = plan_for(specs["phi4"], GPU, max_model_len=131_072, max_memory_bytes=16 * GiB)
    assert shrunk.context_tokens == shrunk.num_pages * 64 < 131_072


def test_without_a_budget_a_cpu_takes_what_the_work_needs_within_the_cgroup(specs):
    roomy = plan_for(specs["whisper"], replace(CPU, host_bytes=1024 * GiB))
    assert roomy.limited_bytes == plan_for(specs["whisper"], CPU).limited_bytes < 4 * GiB
    assert plan_for(specs["whisper"], replace(CPU, host_bytes=2 * GiB)).limited_bytes < 2 * GiB


def test_even_a_toy_model_leaves_a_gpus_allocator_and_cublas_their_room():
    toy = phi4_spec(Workload.tiny().phi4)
    assert plan_for(toy, GPU, max_num_seqs=1).device_parts["worst step"] >= 256 * MiB
    assert plan_for(toy, CPU, max_num_seqs=1).device_parts["worst step"] < 128 * MiB
