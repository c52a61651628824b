# yaml-language-server: $schema=job.schema.json
# Every checkpoint of a training run, against the model that it started from.
# Add --watch to evaluate them as they are written.
suite: tiif:testmini
out: /evals/sana-sweep
baseline: base
models:
  - {name: base, preset: sana-1.5}
  - name: sana
    preset: sana-1.5
    checkpoints: /ckpt/sana/step-*
judge: {backend: vllm, model: Qwen/Qwen2.5-VL-7B-Instruct}
