"""Kill each component of a running job at random times, on a real cluster."""

import contextlib
import itertools
import json
import random
import time

import pytest

from tests.support.jobs import JobFixture, get_type_scores, start_command, wait_until
from tests.support.nodes import LocalCluster, filter_by_title, get_process_tree, kill_processes
from tiif_ray.storage.run_directory import RunDirectory

DELAY = 0.04
SKILLS = (0.3, 0.6, 0.9)
TARGETS = ("generator_start", "judge_start", "ocr_start", "collector", "node", "driver")


@pytest.fixture
def cluster():
    with contextlib.closing(LocalCluster()) as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster


class ChaosScenario:
    def __init__(self, directory, cluster, rng, prompts):
        directory.mkdir()
        self.job, self.cluster, self.rng = (
            JobFixture(directory, SKILLS, prompts, delay=DELAY),
            cluster,
            rng,
        )
        self.generator_counts = itertools.cycle((2, 1, 3))
        self.start_driver()

    def start_driver(self):
        job_file = self.job.write_job(resources={"generators": next(self.generator_counts)})
        with (
            (self.job.directory / "stdout").open("w") as out,
            (self.job.directory / "stderr").open("a") as err,
        ):
            self.driver = start_command(
                "run",
                job_file,
                "--json",
                environment=self.cluster.driver_environment,
                stdout=out,
                stderr=err,
            )

    @property
    def has_exited(self):
        return self.driver.poll() is not None

    def kill_component(self, target):
        """Return False if the job ended first."""
        judged = len(self.job.read_events("judge"))
        wait_until(lambda: self.has_exited or len(self.job.read_events("judge")) > judged + 3)
        time.sleep(self.rng.uniform(0, 1))
        if self.has_exited:
            return False
        if target == "driver":
            kill_processes(get_process_tree(self.driver))
            self.driver.wait()
            self.start_driver()
        elif target == "node":
            self.cluster.remove_node(self.rng.choice(self.cluster.workers))
            self.cluster.add_node()
        else:
            alive, pids = (
                self.cluster.list_processes(),
                {event["pid"] for event in self.job.read_events(target)},
            )
            processes = (
                filter_by_title(alive, "ray::Collector")
                if target == "collector"
                else [p for p in filter_by_title(alive, "ray::") if p.pid in pids]
            )
            if not processes:
                return False
            kill_processes([self.rng.choice(processes)])
        return True

    def verify_scores(self):
        """Return the seconds of work that were repeated."""
        assert self.driver.wait(600) == 0, (self.job.directory / "stderr").read_text()
        models = json.loads((self.job.directory / "stdout").read_text())["models"]
        run_directory = RunDirectory(str(self.job.out))
        for model, skill in zip(models.values(), SKILLS, strict=True):
            assert get_type_scores(model) == self.job.get_expected_scores(skill)
            assert model["images"] == model["expected_images"]
        for group in run_directory.storage.list_names("records"):
            rows = run_directory.segments.read(group)["images"].to_pylist()
            # A row that was delivered twice has the same writer and time.
            assert len({(r["writer"], r["time"]) for r in rows}) == len(
                {r["request"] for r in rows}
            )
        image_count = sum(model["images"] for model in models.values())
        judged = sum(event["size"] == 8 for event in self.job.read_events("judge"))
        return (self.job.count_generated() + judged - 2 * image_count) * DELAY


@pytest.mark.parametrize(
    ("kills", "prompts"),
    [pytest.param(6, 50, marks=pytest.mark.slow), pytest.param(54, 300, marks=pytest.mark.soak)],
)
def test_scores_are_unchanged_by_random_kills(tmp_path, cluster, kills, prompts):
    rng = random.Random(kills)
    remaining_targets = [
        target for _ in range(kills // len(TARGETS)) for target in rng.sample(TARGETS, len(TARGETS))
    ]
    repeated_seconds = 0
    for number in range(10):
        scenario = ChaosScenario(tmp_path / str(number), cluster, rng, prompts)
        try:
            while remaining_targets and not scenario.has_exited:
                target = remaining_targets.pop(0)
                if not scenario.kill_component(target):
                    remaining_targets.append(target)
            repeated_seconds += scenario.verify_scores()
        finally:
            kill_processes(get_process_tree(scenario.driver))
        if not remaining_targets:
            break
    assert not remaining_targets
    print(f"{repeated_seconds / kills:.2f} s of work repeated per kill")
    assert repeated_seconds / kills < 3
