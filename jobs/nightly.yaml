# yaml-language-server: $schema=job.schema.json
# Race every checkpoint on testmini, then confirm the best three on the other prompts of test.
# docs/scoring.md#confirmation gives the simulated cost and regret.
suite: tiif:testmini
out: /evals/sana-nightly
race: {keep: 3}
confirm: {top: 3, suite: "tiif:test"}
models:
  - name: sana
    preset: sana-1.5
    checkpoints: /ckpt/sana/step-*
judge: {backend: vllm, model: Qwen/Qwen2.5-VL-7B-Instruct}
