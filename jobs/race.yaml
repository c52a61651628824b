# yaml-language-server: $schema=job.schema.json
# Find the best three checkpoints, and stop evaluating those that are significantly behind.
# Remove `race` and run it again to resume the eliminated checkpoints.
suite: tiif:test
out: /evals/sana-race
race: {keep: 3}
models:
  - name: sana
    preset: sana-1.5
    checkpoints: /ckpt/sana/step-*
