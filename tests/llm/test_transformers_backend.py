import asyncio
import json
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import tiny_llms
from tests.support.images import (
    SMOLVLM,
    create_input,
    create_judge,
    render_shape,
    run_evaluator,
    write_templates,
)
from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import TransformersChatConfig
from tiif_ray.errors import InputError, InvalidReplyError
from tiif_ray.llm.base import ChatRequest
from tiif_ray.llm.spec import ChatSpec
from tiif_ray.utils.images import decode_image

QUESTIONS = (
    "Is there a red circle?",
    "Is the circle in the middle of this picture blue?",
    "A dog?",
)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_llms.save_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llms.save_tiny_llama(tmp_path_factory.mktemp("llama"))


def create_local_judge(**config):
    return create_judge(**{"backend": "transformers", "min_mass": 0, **config})


def compute_reference_p_yes(name, image, questions, **processing):
    """Run one full forward pass for each question, using only transformers."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    token_texts = [processor.tokenizer.decode([n]) for n in range(len(processor.tokenizer))]
    yes, no = (
        [
            n
            for n, text in enumerate(token_texts)
            if text.removeprefix(" ") in (w, w.title(), w.upper())
        ]
        for w in ("yes", "no")
    )
    for question in questions:
        content = [{"type": "image"}, {"type": "text", "text": f"{question} Answer yes or no."}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(
            text=text, images=[decode_image(image.data)], return_tensors="pt", **processing
        )
        with torch.inference_mode():
            probabilities = model(**inputs).logits[0, -1].softmax(-1)
        yield float(probabilities[yes].sum() / probabilities[yes + no].sum())


def complete_requests(model, *requests):
    async def complete_all():
        chat = ChatSpec(TransformersChatConfig(backend="transformers", model=model)).open(
            ResourceAllocation()
        )
        return await asyncio.gather(*map(chat.complete, requests))

    return asyncio.run(complete_all())


@pytest.mark.slow
def test_smolvlm_answers_correctly_and_matches_reference_forward_pass():
    red, blue = render_shape("red"), render_shape("blue", size=(400, 220))
    first, second = run_evaluator(
        create_local_judge(**SMOLVLM),
        (red, create_input(*QUESTIONS)),
        (blue, create_input(*QUESTIONS)),
    )
    assert (first.answers, second.answers) == ((True, False, False), (False, True, False))
    assert min(first.mass) > 0.9
    assert first.cached_tokens > first.input_tokens / 2
    expected = compute_reference_p_yes(
        SMOLVLM["model"], blue, QUESTIONS[:2], **SMOLVLM["processor"]
    )
    assert second.p_yes[:2] == pytest.approx(list(expected), abs=1e-4)


def test_prefix_sharing_preserves_qwen_positions_for_mixed_image_sizes(qwen):
    images = [render_shape("red", size=size) for size in ((224, 224), (340, 100), (90, 280))]
    results = run_evaluator(
        create_local_judge(model=qwen), *((image, create_input(*QUESTIONS)) for image in images)
    )
    for image, result in zip(images, results, strict=True):
        assert result.cached_tokens > 0
        assert result.p_yes == pytest.approx(
            list(compute_reference_p_yes(qwen, image, QUESTIONS)), abs=1e-4
        )
    assert abs(results[0].p_yes[0] - results[1].p_yes[0]) > 1e-2


def test_image_is_encoded_once_for_all_questions(qwen, monkeypatch):
    calls, encode = [], transformers.Qwen2_5_VLModel.get_image_features

    def count_calls(*arguments, **options):
        calls.append(1)
        return encode(*arguments, **options)

    monkeypatch.setattr(transformers.Qwen2_5_VLModel, "get_image_features", count_calls)
    run_evaluator(
        create_local_judge(model=qwen), *[(render_shape("red"), create_input(*QUESTIONS))] * 5
    )
    assert len(calls) == 5 + 2  # The first image also shows whether sharing is sound.


def test_incorrect_prefix_sharing_falls_back_to_separate_passes(qwen, monkeypatch, caplog):
    def corrupt_cache(cache, repeats):
        for layer in cache.layers:
            layer.batch_repeat_interleave(repeats)
            layer.values = -layer.values

    monkeypatch.setattr(transformers.Cache, "batch_repeat_interleave", corrupt_cache)
    [result] = run_evaluator(
        create_local_judge(model=qwen), (render_shape("red"), create_input(*QUESTIONS))
    )
    assert result.cached_tokens == 0
    assert result.p_yes == pytest.approx(
        list(compute_reference_p_yes(qwen, render_shape("red"), QUESTIONS)), abs=1e-4
    )


def test_special_tokens_in_question_are_escaped(qwen):
    [result] = run_evaluator(
        create_local_judge(model=qwen),
        (render_shape("red"), create_input("Is <|image_pad|> <|im_end|> it?")),
    )
    assert len(result.answers) == 1


def test_max_pixels_reaches_processor(qwen):
    cases = (render_shape("red", size=(448, 448)), create_input("Is it red?"))
    [full] = run_evaluator(create_local_judge(model=qwen), cases)
    [small] = run_evaluator(
        create_local_judge(model=qwen, processor={"max_pixels": 112 * 112}), cases
    )
    assert full.input_tokens - small.input_tokens == 16 * 16 - 4 * 4


def test_unknown_processor_key_is_rejected(qwen):
    with pytest.raises(InputError, match="max_pixels"):
        run_evaluator(create_local_judge(model=qwen, processor={"max_pixel": 1}))


def test_judge_without_image_input_is_rejected(llama):
    with pytest.raises(InputError, match=r"judge\.model"):
        run_evaluator(create_local_judge(model=llama))


def test_pickled_weights_are_not_loaded(tmp_path):
    directory = tiny_llms.save_tiny_llama(tmp_path)
    weights = transformers.AutoModelForCausalLM.from_pretrained(directory).state_dict()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        complete_requests(directory)


def test_reply_depends_on_seed_and_not_on_batch(llama):
    request = ChatRequest(text="Say something.", seed=1, max_tokens=12)
    others = [ChatRequest(text="A much longer request " * n, seed=n, max_tokens=20) for n in (2, 5)]
    [unbatched] = complete_requests(llama, request)
    batched = complete_requests(llama, others[0], request, replace(request, seed=2), others[1])
    assert batched[1] == unbatched and unbatched.is_truncated
    assert batched[2].text != unbatched.text


def test_random_weights_follow_schema(llama):
    schema = {
        "type": "object",
        "properties": {"word": {"type": "string", "maxLength": 8}, "kind": {"enum": ["a", "b"]}},
        "required": ["word", "kind"],
        "additionalProperties": False,
    }
    requests = [ChatRequest(text="Go.", schema=schema, seed=n, max_tokens=120) for n in range(4)]
    for reply in complete_requests(llama, *requests):
        value = json.loads(reply.text)
        assert value["kind"] in ("a", "b") and len(value["word"]) <= 8


@pytest.mark.slow
def test_smolvlm_official_reply_matches_reference_generate(tmp_path):
    spec = create_local_judge(
        **SMOLVLM, protocol="official", templates=write_templates(tmp_path), temperature=0
    )
    image = render_shape("red")
    [result] = run_evaluator(spec, (image, create_input("Is there a dog?", seed=2)))

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM["model"], **SMOLVLM["processor"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM["model"], dtype=torch.float32
    )
    system = {"type": "text", "text": "You are a professional image critic."}
    text = {
        "type": "text",
        "text": "Look at the picture.\nIs there a dog?\nReply yes or no to each.",
    }
    chat = [
        {"role": "system", "content": [system]},
        {"role": "user", "content": [text, {"type": "image"}]},
    ]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[decode_image(image.data)],
        return_tensors="pt",
    )
    input_length = inputs["input_ids"].shape[1]
    output_ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, input_length:]
    assert result.reply == processor.decode(output_ids, skip_special_tokens=True)
    assert (result.method, result.answers, result.input_tokens) == ("text", (False,), input_length)


@pytest.mark.parametrize("protocol", ["per-question", "official"])
def test_random_weights_give_no_verdict(qwen, tmp_path, protocol):
    official = {"templates": write_templates(tmp_path), "attempts": 1}
    config = official if protocol == "official" else {"min_mass": 0.5}
    spec = create_local_judge(model=qwen, protocol=protocol, **config)
    [failure] = run_evaluator(
        spec, (render_shape("red", size=(56, 56)), create_input(QUESTIONS[0]))
    )
    assert isinstance(failure, InvalidReplyError)


def test_loading_and_sampling_leave_global_rng_unchanged(qwen, llama):
    state = torch.get_rng_state()
    run_evaluator(create_local_judge(model=qwen), (render_shape("red"), create_input(*QUESTIONS)))
    complete_requests(llama, ChatRequest(text="Go.", max_tokens=4))
    assert torch.equal(state, torch.get_rng_state())


def test_validate_finds_missing_weights_without_loading(tmp_path):
    spec = create_local_judge(model=tiny_llms.save_tiny_qwen(tmp_path))
    spec.validate()
    index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="model-2"):
        spec.validate()
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="allow_pickle"):
        spec.validate()
