# yaml-language-server: $schema=job.schema.json
# The open models of the TIIF-Bench paper, under its own judge and protocol.
# The FLUX.1 and Stable Diffusion 3 models are gated: accept their terms, and set HF_TOKEN.
suite: tiif:testmini
out: ../runs/paper

models:
  - {name: flux.1-dev, preset: flux.1-dev}
  - {name: sdxl, preset: sdxl}
  - {name: sd-3, preset: sd-3}
  - {name: sd-3.5-large, preset: sd-3.5-large}
  - {name: sd-3.5-medium, preset: sd-3.5-medium}
  - {name: sana-1.5, preset: sana-1.5}
  - {name: sana-sprint, preset: sana-sprint}
  - {name: playground-2, preset: playground-2}
  - {name: playground-2.5, preset: playground-2.5}
  - {name: pixart-alpha, preset: pixart-alpha}
  - {name: pixart-sigma, preset: pixart-sigma}
  - {name: pixart-delta, preset: pixart-delta}
  - {name: lumina-next, preset: lumina-next}
  - {name: hunyuan-dit, preset: hunyuan-dit}
  - {name: qwen-image, preset: qwen-image}
  - {name: janus-pro, preset: janus-pro-7b}

  # These need their own repositories and environments: see docs/own-models.md.
  # LlamaGen and LightGen need an adapter of the same kind.
  # - name: infinity
  #   command: [/envs/infinity/bin/python, -m, tiif_infinity,
  #             --vae_path=/weights/infinity_vae_d32reg.pth, --text_encoder_ckpt=google/flan-t5-xl]
  #   code: /src/Infinity
  #   model: /weights/infinity_2b_reg.pth
  # - name: show-o
  #   command: [/envs/showo/bin/python, -m, tiif_showo, /src/Show-o/configs/showo_demo_512x512.yaml]
  #   code: /src/Show-o
  #   model: showlab/show-o-512x512

judge: {backend: vllm, model: Qwen/Qwen2.5-VL-72B-Instruct, protocol: official, gpus: 4}
