"""A tiny pipeline of each diffusers family that has a preset."""

import diffusers

from tests.support import tiny_models

SIZE = {"num_inference_steps": 2, "width": 16, "height": 16}
SHORT = {"max_sequence_length": 24}
UNBINNED = {"use_resolution_binning": False, "width": 32, "height": 32}
ONE, TWO, THREE = "text_encoder", "text_encoder_2", "text_encoder_3"

# The factory, its settings, its presets, and the encoders that truncate 40 and 300 words.
FAMILIES = {
    "sd": (
        tiny_models.create_sd,
        {"negative_prompt": "blurry"},
        ["sd-1.5", "sd-2.1"],
        [ONE],
        [ONE],
    ),
    "sdxl": (
        tiny_models.create_sdxl,
        {},
        ["sdxl", "playground-2", "playground-2.5"],
        [ONE, TWO],
        [ONE, TWO],
    ),
    "sd3": (
        tiny_models.create_sd3,
        {"max_sequence_length": 64},
        ["sd-3", "sd-3.5-medium", "sd-3.5-large"],
        [ONE, TWO],
        [ONE, TWO, THREE],
    ),
    "flux": (
        tiny_models.create_flux,
        {"max_sequence_length": 64, "true_cfg_scale": 2.0, "negative_prompt": "blurry"},
        ["flux.1-dev", "flux.1-schnell"],
        [ONE],
        [ONE, TWO],
    ),
    "sana": (
        tiny_models.create_sana,
        UNBINNED | {"max_sequence_length": 64},
        ["sana", "sana-bf16", "sana-1.5"],
        [],
        [ONE],
    ),
    "sana-sprint": (
        tiny_models.create_sana_sprint,
        UNBINNED | SHORT,
        ["sana-sprint"],
        [ONE],
        [ONE],
    ),
    "pixart-alpha": (tiny_models.create_pixart, UNBINNED, ["pixart-alpha"], [], [ONE]),
    "pixart-delta": (
        lambda: tiny_models.create_pixart(scheduler=diffusers.LCMScheduler),
        UNBINNED | {"guidance_scale": 0.0},
        ["pixart-delta"],
        [],
        [ONE],
    ),
    "pixart-sigma": (
        lambda: tiny_models.create_pixart(diffusers.PixArtSigmaPipeline),
        UNBINNED,
        ["pixart-sigma"],
        [],
        [ONE],
    ),
    "hunyuan": (tiny_models.create_hunyuan, UNBINNED, ["hunyuan-dit"], [], [ONE, TWO]),
    "lumina": (tiny_models.create_lumina, {}, ["lumina-next"], [], [ONE]),
    "qwen": (
        tiny_models.create_qwen,
        {"max_sequence_length": 128, "true_cfg_scale": 4.0, "negative_prompt": " "},
        ["qwen-image"],
        [],
        [ONE],
    ),
    "flux2": (
        tiny_models.create_flux2,
        {"max_sequence_length": 128, "text_encoder_out_layers": [1]},
        ["flux.2-dev"],
        [],
        [ONE],
    ),
    "flux2-klein": (
        tiny_models.create_flux2_klein,
        SHORT | {"text_encoder_out_layers": [1]},
        ["flux.2-klein-4b"],
        [ONE],
        [ONE],
    ),
    "z-image": (tiny_models.create_z_image, SHORT, ["z-image", "z-image-turbo"], [ONE], [ONE]),
}
