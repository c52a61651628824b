"""Models of the real shape with random weights: the timing is real, and the images are noise.

Each configuration is its library's defaults, with the published model's departures from them.
"""

import gc
import json
import os
import shutil
from pathlib import Path
from typing import Any

import diffusers as d
import torch
import transformers as t
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, processors

_TOKENS = {
    f"{role}_token": f"<{role}>" for role in ("pad", "bos", "unk", "eos", "boi", "eoi", "image")
}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
_TOY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_TOY |= {"num_hidden_layers": 2, "vocab_size": 8}
_TOY_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}


def _create_tokenizer(limit: int, framing: str = "<bos> $A <eos>") -> Any:
    """One token a word. Which token it is makes no difference to the time."""
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(_TOKENS.values())}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        single=framing, special_tokens=[("<bos>", 1), ("<eos>", 3)]
    )
    roles = list(_TOKENS.items())
    return t.PreTrainedTokenizerFast(
        tokenizer_object=words,
        model_max_length=limit,
        extra_special_tokens=dict(roles[4:]),
        **dict(roles[:4]),
    )


def _create_clip_config(toy: bool, width: int = 768, layers: int = 12, **options: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes = _TOY if toy else sizes | {"num_attention_heads": width // 64}
    return t.CLIPTextConfig(**_IDS, **sizes, projection_dim=sizes["hidden_size"], **options)


def _create_vae(toy: bool, **options: Any) -> Any:
    return d.AutoencoderKL(
        block_out_channels=(32,) * 4 if toy else (128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=1 if toy else 2,
        sample_size=1024,
        **options,
    )


def _create_scheduler(scheduler_class: Any, **settings: Any) -> Any:
    with torch.device("cpu"):  # Wherever the weights are being made.
        return scheduler_class(**settings)


def create_sana(toy: bool) -> Any:
    stages = {"block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3}
    small_denoiser, small_encoder = {}, {}
    if toy:
        stages |= {"block_out_channels": (32,) * 6, "layers_per_block": (1,) * 6}
        small_encoder = _TOY | {"num_key_value_heads": 2, "head_dim": 8}
        small_denoiser = _TOY_HEADS | {"cross_attention_dim": 16, "caption_channels": 16}
        small_denoiser |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8}
    return d.SanaPipeline(
        _create_tokenizer(8192, "<bos> $A"),
        t.Gemma2Model(t.Gemma2Config(**_IDS, **small_encoder)),
        d.AutoencoderDC(
            **{f"{end}coder_{key}": value for end in ("en", "de") for key, value in stages.items()},
            downsample_block_type="conv",
            upsample_block_type="interpolate",
            scaling_factor=0.41407,
        ),
        d.SanaTransformer2DModel(**small_denoiser),
        _create_scheduler(
            d.DPMSolverMultistepScheduler,
            use_flow_sigmas=True,
            flow_shift=3.0,
            prediction_type="flow_prediction",
        ),
    )


def create_sdxl(toy: bool) -> Any:
    narrow, wide = _create_clip_config(toy), _create_clip_config(toy, 1280, 32, hidden_act="gelu")
    unet = d.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(32,) * 3 if toy else (320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=1 if toy else (1, 2, 10),
        attention_head_dim=2 if toy else (5, 10, 20),
        cross_attention_dim=narrow.hidden_size + wide.hidden_size,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=6 * 256 + wide.projection_dim,
    )
    encoders = t.CLIPTextModel(narrow), t.CLIPTextModelWithProjection(wide)
    scheduler = _create_scheduler(
        d.EulerDiscreteScheduler, beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    return d.StableDiffusionXLPipeline(
        _create_vae(toy, scaling_factor=0.13025),
        *encoders,
        _create_tokenizer(77),
        _create_tokenizer(77),
        unet,
        scheduler,
    )


def create_flux(toy: bool) -> Any:
    t5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    small = {}
    if toy:
        t5 = {"d_model": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        small = _TOY_HEADS | {"joint_attention_dim": 16, "pooled_projection_dim": 16}
        small |= {"num_single_layers": 2, "axes_dims_rope": (2, 2, 4)}
    vae_options = {"use_quant_conv": False, "use_post_quant_conv": False}
    return d.FluxPipeline(
        _create_scheduler(d.FlowMatchEulerDiscreteScheduler, shift=3.0, use_dynamic_shifting=True),
        _create_vae(
            toy, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, **vae_options
        ),
        t.CLIPTextModel(_create_clip_config(toy)),
        _create_tokenizer(77),
        t.T5EncoderModel(t.T5Config(**t5, feed_forward_proj="gated-gelu")),
        _create_tokenizer(512, "$A <eos>"),
        d.FluxTransformer2DModel(guidance_embeds=True, **small),
    )


def create_janus(toy: bool) -> Any:
    width = 16 if toy else 4096
    text = {"model_type": "llama", "vocab_size": 102400, "num_hidden_layers": 30, **_IDS}
    vision = {"projection_dim": width}
    codes = {"projection_dim": width, "image_token_embed_dim": width}
    if toy:
        text |= _TOY
        vision |= {"hidden_size": 16, "num_hidden_layers": 1}
        vision |= {"image_size": 64, "num_image_tokens": 16}
        codes |= {"base_channels": 32, "channel_multiplier": (1, 1), "num_embeddings": 64}
    model = t.JanusForConditionalGeneration(
        t.JanusConfig(
            text_config=text, vision_config=vision, vq_config=codes, tie_word_embeddings=False
        )
    )
    model.generation_config = t.GenerationConfig(**_IDS, generation_kwargs={"boi_token_id": 4})
    return model


FACTORIES = {"sana": create_sana, "sdxl": create_sdxl, "flux": create_flux, "janus": create_janus}


def create_model(name: str, toy: bool) -> Any:
    """In bf16 on the GPU, which samples billions of weights in a moment. A toy is on the CPU."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cpu" if toy else "cuda"):
            return FACTORIES[name](toy)
    finally:
        torch.set_default_dtype(torch.float32)


def _save_model(name: str, directory: Path, toy: bool) -> None:
    model = create_model(name, toy)
    model.save_pretrained(directory, max_shard_size="20KB" if toy else "1GB")
    del model
    gc.collect()
    torch.cuda.empty_cache()


def write_pipeline(name: str, directory: Path, checkpoint_count: int, toy: bool) -> None:
    """`directory/base`, and `directory/step-N` for its denoiser."""
    _save_model(name, directory / "base", toy)
    denoiser = directory / "base" / ("unet" if name == "sdxl" else "transformer")
    shard = min(denoiser.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    for step in range(checkpoint_count):
        # Checkpoints differ in one weight, and share the other shards through hard links.
        shard_copy = (
            shutil.copytree(denoiser, directory / f"step-{step}", copy_function=os.link)
            / shard.name
        )
        shard_copy.unlink()
        with shutil.copy(shard, shard_copy).open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(bytes([step]))


def write_janus(directory: Path, toy: bool) -> None:
    _save_model("janus", directory, toy)
    chat = "User: {{ messages[0].content[0].text }} Assistant:"
    processor = t.JanusProcessor(t.JanusImageProcessor(), _create_tokenizer(4096, "<bos> $A"), chat)
    processor.save_pretrained(directory)


def write_judge(model: str, directory: Path, toy: bool) -> int:
    """A copy of the judge without its weights, for vLLM to initialise. Returns their count."""
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja"])
    shutil.copytree(model, directory, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*"))
    config = t.AutoConfig.from_pretrained(directory)
    if toy and config.model_type == "qwen2_5_vl":
        # The attention heads keep their size, which the rotary embedding's sections depend on.
        text = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
        text |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "intermediate_size": 64}
        vision = {"depth": 1, "fullatt_block_indexes": [0], "out_hidden_size": 128}
        config.text_config.update(text | {"max_position_embeddings": 4096})
        config.vision_config.update(vision)
        config.save_pretrained(directory)
    with torch.device("meta"):
        parameter_count = t.AutoModelForImageTextToText.from_config(config).num_parameters()
    # tiif-ray budgets GPU memory by the size of the weights, so sparse files stand in for them.
    size = parameter_count // 4
    for n in range(4):
        tensor = {"dtype": "BF16", "shape": [size], "data_offsets": [0, 2 * size]}
        header = json.dumps({f"padding{n}": tensor}).encode()
        with (directory / f"model-{n}.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + 2 * size)
    return parameter_count
