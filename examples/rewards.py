"""Reward functions for RL trainers. Neither trainer passes questions, so they come from a suite.

Start one server for all ranks, and name it and the suites in the environment:

    vllm serve Qwen/Qwen2.5-VL-7B-Instruct --port 8000
    export REWARD_SUITE=train.jsonl EVALUATION_SUITE=tiif:testmini
    export REWARD_JUDGE='{"backend": "openai", "base_url": "http://127.0.0.1:8000/v1",
                          "model": "Qwen/Qwen2.5-VL-7B-Instruct"}'
"""

import functools
import json
import os

import tiif_ray


@functools.cache
def get_judge():
    """One judge per process. It warns if the reward suite overlaps the evaluation suite."""
    return tiif_ray.Judge(
        json.loads(os.environ["REWARD_JUDGE"]),
        suite=os.environ.get("REWARD_SUITE"),
        evaluation_suite=os.environ.get("EVALUATION_SUITE"),
    )


def get_reward(result):
    """Probabilities rank the images of a group more finely than yes and no do."""
    return result.score if result.soft_score is None else result.soft_score


def tiif_score(device):
    """For Flow-GRPO: add it to `score_functions` in flow_grpo/rewards.py."""
    judge = get_judge()

    def score_batch(images, prompts, metadata):
        rewards = [get_reward(result) for result in judge.score(images, prompts)]
        groups = {prompt: [] for prompt in prompts}
        for prompt, reward in zip(prompts, rewards, strict=True):
            if reward is not None:
                groups[prompt].append(reward)
        # A zero would punish the policy for the judge's failure. Its group's mean is neutral.
        means = {prompt: sum(group) / len(group) for prompt, group in groups.items() if group}
        if missing := groups.keys() - means.keys():
            raise RuntimeError(f"the judge failed on every image of {min(missing)!r}")
        return [means[p] if r is None else r for p, r in zip(prompts, rewards, strict=True)], {}

    return score_batch


async def compute_score(solution_image, ground_truth, **_):
    """For verl-omni, with the prompt as `ground_truth`. Concurrent calls are batched."""
    [result] = await get_judge().score_async([solution_image], [ground_truth])
    if result.failure:
        raise RuntimeError(f"the judge failed: {result.failure}")
    return {"score": get_reward(result)}
