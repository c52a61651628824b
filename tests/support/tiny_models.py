"""Tiny random models of the real classes."""

import diffusers as d
import torch
import transformers as t
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["a", "red", "blue", "green", "cat", "dog", "ball", "on", "under", "the", "table", "blurry"]
SPECIAL = ["<pad>", "<s>", "<unk>", "</s>", "<boi>", "<eoi>", "<image>"]
VOCABULARY = len(SPECIAL) + len(WORDS)
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
    "{% else %}{{ m.content[0].text }}{% endif %} {% endfor %}"
)
IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
DECODER = {**IDS, **LAYERS, "num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8}


def create_tokenizer(limit=12, framing="<s> $A </s>", **more):
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(SPECIAL + WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        single=framing, special_tokens=[("<s>", 1), ("</s>", 3)]
    )
    names = dict(zip(("pad_token", "bos_token", "unk_token", "eos_token"), SPECIAL, strict=False))
    return t.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=limit, chat_template=TEMPLATE, **names, **more
    )


def create_clip(kind=t.CLIPTextModel):
    sizes = {"num_hidden_layers": 2, "projection_dim": 16, "max_position_embeddings": 12}
    return kind(t.CLIPTextConfig(**IDS, **LAYERS, **sizes))


def create_t5(width=32):
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return t.T5EncoderModel(t.T5Config(vocab_size=VOCABULARY, **sizes))


def create_vae(kind=d.AutoencoderKL, levels=2, **more):
    return kind(
        block_out_channels=(4,) * levels,
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        layers_per_block=1,
        norm_num_groups=2,
        **more,
    )


def create_unet(**more):
    return d.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=2,
        norm_num_groups=2,
        **{"cross_attention_dim": 16, **more},
    )


def create_sd(**more):
    scheduler = d.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return d.StableDiffusionPipeline(
        create_vae(), create_clip(), create_tokenizer(), create_unet(), scheduler, **parts | more
    )


def create_sdxl():
    denoiser = create_unet(
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=28,
    )
    encoders = (
        create_clip(),
        create_clip(t.CLIPTextModelWithProjection),
        create_tokenizer(),
        create_tokenizer(),
    )
    scheduler = d.EulerAncestralDiscreteScheduler()
    return d.StableDiffusionXLPipeline(create_vae(), *encoders, denoiser, scheduler)


FLOW = d.FlowMatchEulerDiscreteScheduler
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}


def create_sd3():
    denoiser = d.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
        **HEADS,
    )
    clips = [
        part
        for _ in "12"
        for part in (create_clip(t.CLIPTextModelWithProjection), create_tokenizer())
    ]
    return d.StableDiffusion3Pipeline(
        denoiser, FLOW(), create_vae(shift_factor=0.1), *clips, create_t5(), create_tokenizer()
    )


def create_flux(guidance_embeds=True):
    denoiser = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=16,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=guidance_embeds,
        **HEADS,
    )
    encoders = (create_clip(), create_tokenizer(), create_t5(), create_tokenizer())
    return d.FluxPipeline(FLOW(), create_vae(shift_factor=0.1), *encoders, denoiser)


def create_sana_denoiser(**more):
    return d.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=16,
        sample_size=8,
        **{"num_layers": 2, **HEADS, **more},
    )


def create_sana(kind=d.SanaPipeline, scheduler=FLOW, **more):
    sizes = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    autoencoder = d.AutoencoderDC(
        latent_channels=4,
        **{f"{side}_{name}": v for side in ("encoder", "decoder") for name, v in sizes.items()},
    )
    encoder = t.Gemma2Model(t.Gemma2Config(**DECODER))
    return kind(create_tokenizer(), encoder, autoencoder, create_sana_denoiser(**more), scheduler())


def create_sana_sprint():
    return create_sana(d.SanaSprintPipeline, d.SCMScheduler, guidance_embeds=True)


def create_pixart(kind=d.PixArtAlphaPipeline, scheduler=d.DPMSolverMultistepScheduler):
    denoiser = d.PixArtTransformer2DModel(
        sample_size=8, num_layers=1, cross_attention_dim=16, caption_channels=32, **HEADS
    )
    return kind(create_tokenizer(), create_t5(), create_vae(), denoiser, scheduler())


def create_hunyuan():
    denoiser = d.HunyuanDiT2DModel(
        in_channels=4,
        patch_size=2,
        sample_size=2,
        hidden_size=16,
        num_layers=2,
        cross_attention_dim=16,
        cross_attention_dim_t5=32,
        pooled_projection_dim=8,
        **HEADS,
    )
    bert = t.BertModel(t.BertConfig(**IDS, **LAYERS, num_hidden_layers=1))
    parts = (
        create_vae(levels=4),
        bert,
        create_tokenizer(),
        denoiser,
        d.DDPMScheduler(),
        None,
        None,
        False,
    )
    return d.HunyuanDiTPipeline(*parts, create_t5(), create_tokenizer())


def create_lumina():
    denoiser = d.LuminaNextDiT2DModel(
        sample_size=4,
        hidden_size=16,
        num_layers=1,
        num_attention_heads=2,
        num_kv_heads=2,
        multiple_of=8,
        cross_attention_dim=16,
    )
    torch.nn.init.zeros_(denoiser.pad_token)  # diffusers leaves it uninitialised.
    encoder = t.GemmaModel(t.GemmaConfig(**DECODER))
    return d.LuminaPipeline(denoiser, FLOW(), create_vae(levels=4), encoder, create_tokenizer())


def create_qwen():
    denoiser = d.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        joint_attention_dim=16,
        axes_dims_rope=(2, 2, 4),
        **HEADS,
    )
    autoencoder = d.AutoencoderKLQwenImage(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    config = t.Qwen2_5_VLConfig(
        text_config={**DECODER, "rope_parameters": rope},
        vision_config={"depth": 1, "num_heads": 2, "out_hidden_size": 16, **LAYERS},
    )
    encoder = t.Qwen2_5_VLForConditionalGeneration(config)
    return d.QwenImagePipeline(FLOW(), autoencoder, encoder, create_tokenizer(), denoiser)


def _create_flux2_components(guidance_embeds):
    denoiser = d.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=16,
        axes_dims_rope=(2, 2, 2, 2),
        timestep_guidance_channels=8,
        guidance_embeds=guidance_embeds,
        **HEADS,
    )
    return FLOW(), create_vae(d.AutoencoderKLFlux2, latent_channels=4), denoiser


def create_flux2():
    scheduler, autoencoder, denoiser = _create_flux2_components(True)
    config = t.Mistral3Config(
        text_config={"model_type": "mistral", **DECODER},
        vision_config={"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 8, **LAYERS},
    )
    processor = t.PixtralProcessor(
        t.PixtralImageProcessor(), create_tokenizer(), chat_template=TEMPLATE, image_token="<image>"
    )
    encoder = t.Mistral3ForConditionalGeneration(config)
    return d.Flux2Pipeline(scheduler, autoencoder, encoder, processor, denoiser)


def create_flux2_klein():
    scheduler, autoencoder, denoiser = _create_flux2_components(False)
    encoder = t.Qwen3ForCausalLM(t.Qwen3Config(**DECODER))
    return d.Flux2KleinPipeline(scheduler, autoencoder, encoder, create_tokenizer(), denoiser)


def create_z_image():
    denoiser = d.ZImageTransformer2DModel(
        in_channels=4,
        dim=16,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[4, 2, 2],
        axes_lens=[256, 32, 32],
    )
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
        torch.nn.init.normal_(token)
    encoder = t.Qwen3Model(t.Qwen3Config(**DECODER))
    return d.ZImagePipeline(
        FLOW(), create_vae(shift_factor=0.1), encoder, create_tokenizer(), denoiser
    )


def create_janus():
    config = t.JanusConfig(
        text_config={"model_type": "llama", **DECODER, "initializer_range": 0.5},
        vision_config={
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
            "projection_dim": 16,
            "num_image_tokens": 16,
        },
        vq_config={
            "num_embeddings": 32,
            "latent_channels": 8,
            "base_channels": 32,
            "channel_multiplier": (1, 1),
            "num_res_blocks": 1,
            "projection_dim": 16,
            "image_token_embed_dim": 16,
            "initializer_range": 0.1,
        },
        tie_word_embeddings=False,
    )
    model = t.JanusForConditionalGeneration(config)
    for weight in model.model.generation_head.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.generation_config.pad_token_id, model.generation_config.bos_token_id = 0, 1
    model.generation_config.generation_kwargs = {"boi_token_id": 4}
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    words = create_tokenizer(512, "<s> $A", extra_special_tokens=marks)
    return model.eval(), t.JanusProcessor(t.JanusImageProcessor(), words, TEMPLATE)


def build_pipeline(make, *arguments, seed=0, **options):
    torch.manual_seed(seed)
    pipe = make(*arguments, **options)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def perturb_weights(module, seed):
    """The same module after some training."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return module
