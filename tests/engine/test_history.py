"""History does not matter: after any sequence of edits, runs and crashes, the models of the latest
job have the scores that an empty run directory gives them."""

import itertools
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import tiif_ray
from tests.support.jobs import JobFixture, write_suite
from tiif_ray.config.loader import load_job
from tiif_ray.engine import core
from tiif_ray.engine.engine import EvalEngine
from tiif_ray.executor.inline import InlineExecutor
from tiif_ray.storage.collector import WriteBuffer

SCORE_KEYS = ("overall", "types", "ocr", "images", "complete")
steps = st.integers(1, 4)


class KilledError(BaseException):
    pass


class KilledExecutor(InlineExecutor):
    """Ends the driver as SIGKILL does: whatever is still in the write buffer is lost."""

    def __init__(self, job, poll_count, patch):
        super().__init__(job)
        self.poll_count, self.patch = poll_count, patch

    def poll(self, timeout):
        self.poll_count -= 1
        if self.poll_count < 0:
            self.patch.setattr(WriteBuffer, "flush", lambda *_, **__: None)
            raise KilledError
        return super().poll(timeout)


class RunDirectoryHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.job = JobFixture(Path(tempfile.mkdtemp()), (0.05, 0.95), executor="inline")
        self.job.entry |= {"batch_size": 16, "options": {}}
        self.job.job |= {"subset": 3, "judge": {"backend": "tests.support.fakes:FakeJudge"}}
        write_suite(self.job.directory / "suite.jsonl", prompts=20)
        write_suite(self.job.directory / "other.jsonl", prompts=3, question="Is {} big?")
        self.fresh_ids = itertools.count()

    @rule(step=steps, skill=st.sampled_from(["0.05", "0.5", "0.95", "corrupt"]))
    def write_checkpoint(self, step, skill):
        self.job.get_checkpoint(step).write_text(skill)

    @precondition(lambda self: len(list(self.job.directory.glob("ckpt/*"))) > 1)
    @rule(step=steps)
    def delete_checkpoint(self, step):
        self.job.get_checkpoint(step).unlink(missing_ok=True)

    @rule(
        change=st.sampled_from(
            [{"name": "p"}, {"name": "q"}, {"settings": {}}, {"settings": {"boost": 0.3}}]
        )
    )
    def change_entry(self, change):
        self.job.entry |= change

    @rule(
        change=st.sampled_from(
            [
                *({"suite": s} for s in ("suite.jsonl", ["suite.jsonl", "other.jsonl"])),
                *({"seed": seed} for seed in (0, 1)),
                *({"samples": samples} for samples in (1, 2)),
                *({"keep_images": keep_images} for keep_images in (False, True)),
                *(
                    {"judge": {"backend": "tests.support.fakes:FakeJudge", "options": {"noise": n}}}
                    for n in (0.1, 0.3)
                ),
                {"race": {"keep": 1}, "subset": None},
                {"race": None, "subset": 3},
            ]
        )
    )
    def change_job(self, change):
        self.job.job |= change

    @rule(poll_count=st.integers(0, 25))
    def crash(self, poll_count):
        job, origin = load_job(self.job.write_job())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(core, "TICK_INTERVAL_S", 0)
            patch.setattr(core, "WRITE_INTERVAL_S", 0)
            executor = KilledExecutor(job, poll_count, patch)
            try:
                EvalEngine(job, origin).run(executor=executor)
            except KilledError:
                return
        if poll_count == executor.poll_count:  # The job had no work, so nothing shut it down.
            executor.shutdown()

    @rule()
    def run_and_compare(self):
        fresh_out = f"fresh-{next(self.fresh_ids)}"
        fresh_summary, expected = self.run_job(fresh_out)
        summary, actual = self.run_job("out")
        assert summary.is_complete == fresh_summary.is_complete
        for fresh_document, document in zip(expected, actual, strict=True):
            for name, fresh_model in fresh_document["models"].items():
                model = document["models"][name]
                if fresh_model["complete"] or not self.job.job.get("race"):
                    assert [model[k] for k in SCORE_KEYS] == [fresh_model[k] for k in SCORE_KEYS]
        assert self.run_job("out")[0].work_counts["generated"] == 0

    def run_job(self, out):
        summary = EvalEngine(*load_job(self.job.write_job(out=out))).run()
        return summary, tiif_ray.load_results(self.job.directory / out).documents

    def teardown(self):
        self.run_and_compare()
        shutil.rmtree(self.job.directory)


@pytest.mark.parametrize(
    "example_count",
    [2, pytest.param(8, marks=pytest.mark.slow), pytest.param(150, marks=pytest.mark.soak)],
)
def test_scores_do_not_depend_on_history(example_count):
    options = settings(
        max_examples=example_count, stateful_step_count=14, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(RunDirectoryHistory, settings=options)
