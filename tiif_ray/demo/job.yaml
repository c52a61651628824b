# Three checkpoints of a tiny model that generates coloured shapes. Change anything and run
#   tiif-ray run job.yaml
# Only the work that the change affects is repeated. Paths are relative to this file.
suite: shapes.jsonl
out: .
models:
  - name: shapes
    checkpoints: checkpoints/step-*
    settings: {num_inference_steps: 20, guidance_scale: 3, width: 64, height: 64}
    batch_size: 8
judge:
  backend: transformers
  model: HuggingFaceTB/SmolVLM-500M-Instruct
  # One bicubic resize, straight to the vision encoder's input size.
  processor: {do_image_splitting: false, size: {longest_edge: 512}, resample: 3}
ocr: {backend: rapidocr}
