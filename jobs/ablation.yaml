# yaml-language-server: $schema=job.schema.json
# Guidance against steps: twelve settings on one load of the weights, keeping no images.
suite: tiif:test
subset: 500
out: /evals/sdxl-ablation
keep_images: false
models:
  - name: sdxl
    preset: sdxl
    grid:
      guidance_scale: [2, 3.5, 5, 7.5]
      num_inference_steps: [10, 25, 50]
