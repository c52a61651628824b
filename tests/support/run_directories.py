"""Run directories written by real jobs on the inline executor, for tests of their readers."""

import json
from unittest import mock

from tests.support.jobs import write_suite

JUDGE = {"backend": "tests.support.fakes:FakeJudge"}
OTHER_JUDGE = JUDGE | {"options": {"noise": 0.3}}
ITEM_COUNT = 12


class RatingScorer:
    def score(self, image, prompt):
        return image.getpixel((0, 0))[1] / 200


class SweepFixture:
    def __init__(self, directory, cli, skills=(0.95, 0.1, 0.5), out="out"):
        self.directory, self.out, self._cli = directory, directory / out, cli
        (directory / "ckpt").mkdir(parents=True)
        write_suite(directory / "suite.jsonl", ITEM_COUNT // 2)
        for step, skill in enumerate(skills, 1):
            self.get_checkpoint(step).write_text(str(skill))
        self.entry = {
            "name": "m",
            "backend": "tests.support.fakes:FakeGenerator",
            "checkpoints": "ckpt/step-*",
        }

    def get_checkpoint(self, step):
        return self.directory / f"ckpt/step-{step}"

    def run(self, *arguments, entry=None, code=0, **job_keys):
        """Run a job with the `entry` keys changed, and return its scores."""
        job = {
            "suite": "suite.jsonl",
            "out": str(self.out),
            "models": [self.entry | (entry or {})],
            "judge": JUDGE,
            "ocr": None,
            "resources": {"executor": "inline", "gpus": 0},
        }
        path = self.directory / "job.yaml"
        path.write_text(json.dumps(job | job_keys))
        with mock.patch("tiif_ray.report.html.builder.save_report"):  # A third of a run's time.
            return self.read_json("run", path, *arguments, code=code)

    def score(self, *arguments, code=0):
        return self.read_json("score", self.out, *arguments, code=code)

    def get_status(self, *arguments, code=0):
        return self.read_json("status", self.out, *arguments, code=code)

    def read_json(self, *arguments, code=0):
        outcome = self._cli(*arguments, "--json")
        assert outcome.code == code, outcome.err
        return json.loads(outcome.out)

    def list_images(self):
        return {path.name for path in self.out.glob("images/*/[!.]*")}

    def delete_members(self):
        """Make the catalog look as the first release wrote it: without the `members` table."""
        for path in self.out.glob("records/catalog/members-*"):
            path.unlink()


def get_ranked_names(scores):
    return sorted(row["model"] for row in scores["ranking"])


def get_mean_scores(scores):
    return {name: model["mean"]["score"] for name, model in scores["models"].items()}
