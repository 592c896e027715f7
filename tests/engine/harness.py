"""The real engine in the test's own process.

engine = LocalEngine(folder_or_name, dtype="float32")
clip = engine.clip(samples)
(update,) = engine.run([Job(prompt, 8, clips=[clip], windows=windows)])
"""

from contextlib import ExitStack
from dataclasses import replace

from auricle.audio.spool import Spool
from auricle.budget import Budget
from auricle.engine.core import Engine
from auricle.engine.device import detect_hardware
from auricle.engine.loop import load_runner
from auricle.engine.messages import Load
from auricle.engine.planner import make_plan
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import read_prompts, read_spec
from auricle.options import EngineOptions, Limits


class LocalEngine:
    def __init__(self, model, *, plan_changes=None, **options):
        options = EngineOptions(**{"device": "cpu", **options})
        checkpoint = Checkpoint.open(str(model))
        self.spec = read_spec(checkpoint, options)
        self.prompts = read_prompts(checkpoint, self.spec)
        plan = make_plan(self.spec, detect_hardware(options.device), options, Limits())
        self.plan = replace(plan, **(plan_changes or {}))
        self.spool = Spool(Budget("spool space", 2**40))
        files = None if options.load_format == "dummy" else checkpoint.weight_files()
        self.runner = load_runner(Load(self.spec, self.plan, files, False), self.spool.fileno())
        self._clips = ExitStack()

    def clip(self, samples):
        clip = self._clips.enter_context(self.spool.clip())
        self.spool.append(clip, samples)
        return clip

    def run(self, jobs, *, raising=True):
        """Runs the jobs together. Each gives its last update with all its tokens, or its error."""
        reports = []
        engine = Engine(self.runner, reports.append)
        self.scheduler = engine.scheduler
        for job_id, job in enumerate(jobs):
            engine.add(job_id, job)
        while not engine.idle:
            engine.run(engine.scheduler.schedule())
        assert engine.scheduler.pool.num_free == self.plan.num_pages
        results = []
        for job_id in range(len(jobs)):
            outcomes = [report.outcome for report in reports if report.job_id == job_id]
            if not isinstance(outcomes[-1], Exception):
                tokens = [token for outcome in outcomes for token in outcome.tokens]
                results.append(replace(outcomes[-1], tokens=tokens))
            elif raising:
                raise outcomes[-1]
            else:
                results.append(outcomes[-1])
        return results
