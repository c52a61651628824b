# yaml-language-server: $schema=job.schema.json
# The last ten LoRAs of a training run, each at two strengths.
suite: tiif:testmini
out: /evals/sd35-lora
baseline: base
models:
  - {name: base, preset: sd-3.5-medium}
  - name: lora
    preset: sd-3.5-medium
    checkpoints: /ckpt/grpo/checkpoint-*/lora
    last: 10
    grid: {lora_scale: [0.7, 1.0]}
