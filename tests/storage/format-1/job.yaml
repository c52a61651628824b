suite: shapes.jsonl
out: .
models:
  - name: shapes
    checkpoints: checkpoints/step-*
    settings: {num_inference_steps: 20, guidance_scale: 3, width: 64, height: 64}
    batch_size: 8
judge:
  backend: transformers
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
  processor: {do_image_splitting: false}
ocr: {backend: rapidocr}
