# yaml-language-server: $schema=job.schema.json
# Judge images that exist already, at /data/output/<type>/<name>/short_description/0.png.
suite: tiif:testmini
out: /evals/existing
models:
  - {name: midjourney, images: /data/output}
judge: {backend: vllm, model: Qwen/Qwen2.5-VL-7B-Instruct}
