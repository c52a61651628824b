# yaml-language-server: $schema=job.schema.json
# One public model on testmini, on one GPU of 48 GB or more; on a smaller one, the judge and the
# generator alternate. On a cluster, add --out with a shared directory or an s3:// URI.
suite: tiif:testmini
out: ../runs/first
models:
  - {name: sana, preset: sana}
judge: {backend: vllm, model: Qwen/Qwen2.5-VL-7B-Instruct}
