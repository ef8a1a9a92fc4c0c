"""Tiny random checkpoints of the real architectures, saved as the hub's are."""

import json
from functools import partial

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.glm4v.image_processing_pil_glm4v import Glm4vImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CORPUS = (
    "Let me see the image again:\n\nThe bar is tall. Wait, the answer is not clear. User: What is shown? "
    "Assistant: a chart of fruit. Question Answer system user assistant the final answer"
)
IDEFICS_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% if turn.content[0].type != 'image' %} {% endif %}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING_TEMPLATE = QWEN_TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
INTERNVL_TEMPLATE = QWEN_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<IMG_CONTEXT>\\n")
# As the published one, it takes parts from the user alone.
GLM_TEMPLATE = (
    "[gMASK]<sop>{% for turn in messages %}<|{{ turn.role }}|>{{ '\n' }}"
    "{% if turn.role != 'user' or turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<|begin_of_image|><|image|><|end_of_image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ '\n' }}{% endif %}"
)
GEMMA_TEMPLATE = (
    "<bos>{% for turn in messages %}<start_of_turn>{{ turn.role | replace('assistant', 'model') }}\n"
    "{% for part in turn.content %}{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
GEMMA4_TEMPLATE = (
    "<bos>{% if enable_thinking %}<|turn>system\n<|think|>\n<turn|>\n{% endif %}"
    "{% for turn in messages %}<|turn>{{ turn.role | replace('assistant', 'model') }}\n"
    "{% for part in turn.content %}{{ '<|image|>' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
# Sizes that are not multiples of the kernels' 16 lanes, and weights large enough for attention to matter.
TEXT = {"num_hidden_layers": 2, "intermediate_size": 72, "max_position_embeddings": 2048, "initializer_range": 0.2}


def _tokenizer(controls, end, words=(), **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(controls)
    backend.add_tokens([*words, "<think>", "</think>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, extra_special_tokens=named
    )


def _save(model, folder, end_id, dtype):
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start as zeros and norms as ones, which would hide their absence
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.lm_head.weight.data[[end_id, -2, -1]] = 0  # no end and no think tags, so that replies are long
    model.generation_config = hf.GenerationConfig(eos_token_id=end_id, pad_token_id=end_id, do_sample=True, top_k=1)
    model.to(dtype).save_pretrained(folder)
    return folder


def save_idefics3(folder, dtype=torch.float32, tower_width=24):
    torch.manual_seed(0)
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    controls = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    tokenizer = _tokenizer(controls, "<end_of_utterance>")
    images = Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48})
    hf.Idefics3Processor(images, tokenizer, image_seq_len=36, chat_template=IDEFICS_TEMPLATE).save_pretrained(folder)
    heads = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2}
    vision = {"hidden_size": tower_width, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **heads, **TEXT},
        vision_config={"image_size": 48, "patch_size": 4, "initializer_range": 0.2, **vision},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.eos_token_id,
    )
    return _save(hf.Idefics3ForConditionalGeneration(config), folder, tokenizer.eos_token_id, dtype)


def save_qwen(folder, kind, text, vision, dtype=torch.float32, tied=False, template=QWEN_TEMPLATE, **sizes):
    torch.manual_seed(0)
    markers = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = _tokenizer(["<|im_start|>", "<|im_end|>", *(f"<|{name}|>" for name in markers.values())], "<|im_end|>")
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=28 * 28 * 100).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    heads = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    text = {"vocab_size": len(tokenizer), "rope_parameters": rope, **heads, **ends, **TEXT} | text | sizes
    width = {"out_hidden_size" if "hidden_size" in vision else "hidden_size": text["hidden_size"]}
    config = getattr(hf, f"{kind}Config")(
        text_config=text,
        vision_config={"depth": 1, "num_heads": 2, "patch_size": 14, "initializer_range": 0.1} | width | vision,
        tie_word_embeddings=tied,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in markers.items()},
    )
    model = getattr(hf, f"{kind}ForConditionalGeneration")(config)
    model.lm_head.weight.data[len(tokenizer) - 2 :] *= 1e-3  # in a larger vocabulary, these would be no text
    return _save(model, folder, tokenizer.eos_token_id, dtype)


def _qwen(kind, text, vision):
    return lambda folder, *given, **changes: save_qwen(folder, kind, text, vision, *given, **changes)


_TOWER = {"hidden_size": 32, "intermediate_size": 40}
_DEEPSTACK = _TOWER | {"depth": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_INTERLEAVED = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 3, 3], "mrope_interleaved": True}
_QWEN3 = {"num_hidden_layers": 3, "head_dim": 24, "rope_parameters": _INTERLEAVED}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_RECURRENT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 48,
    "rope_parameters": _INTERLEAVED | {"partial_rotary_factor": 0.5},
    **{f"linear_{name}_head_dim": 16 for name in ("key", "value")},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
save_qwen2_vl = _qwen("Qwen2VL", {}, {"embed_dim": 32})
save_qwen3_vl = _qwen("Qwen3VL", _QWEN3, _DEEPSTACK)
save_thinking = partial(save_qwen3_vl, template=THINKING_TEMPLATE)


def save_internvl(folder, dtype=torch.float32, language="qwen3"):
    torch.manual_seed(0)
    tokenizer = _tokenizer(["<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"], "<|im_end|>")
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(INTERNVL_TEMPLATE)
    GotOcr2ImageProcessorPil(size={"height": 48, "width": 48}, max_patches=4).save_pretrained(folder)
    heads = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.InternVLConfig(
        text_config={
            "model_type": language,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
            "vocab_size": len(tokenizer),
            **heads,
            **TEXT,
        },
        vision_config={"image_size": 48, "patch_size": 4, "initializer_range": 0.2, **vision},
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        image_seq_length=36,
        tie_word_embeddings=False,
    )
    return _save(hf.InternVLForConditionalGeneration(config), folder, tokenizer.eos_token_id, dtype)


def save_gemma3(folder, dtype=torch.float32, tied=False):
    """Its window is shorter than a context, and its runs of line breaks are single tokens, as the real one's are."""
    torch.manual_seed(0)
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    controls = ["<bos>", "<start_of_turn>", "<end_of_turn>", *named.values()]
    tokenizer = _tokenizer(controls, "<end_of_turn>", ["\n" * count for count in (2, 3, 4)], **named)
    images = Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    hf.Gemma3Processor(images, tokenizer, chat_template=GEMMA_TEMPLATE, image_seq_length=36).save_pretrained(folder)
    heads = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    window = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 30, "query_pre_attn_scalar": 9}
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma3Config(
        text_config={"vocab_size": len(tokenizer), "tie_word_embeddings": tied, **heads, **window, **TEXT},
        vision_config={"image_size": 48, "patch_size": 4, "vision_use_head": False, **vision},
        mm_tokens_per_image=36,
        tie_word_embeddings=tied,
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in named.items()},
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    # It tends to repeat one token, and half a character would leave no place for a look.
    model.lm_head.weight.data[[token for token in range(256) if not tokenizer.decode(token).isalnum()]] = 0
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)  # it starts as zeros
    return _save(model, folder, tokenizer.eos_token_id, dtype)


def save_gemma4(folder, dtype=torch.float32):
    """With what any of its sizes has: heads of two sizes, shared keys, embeddings for each layer and capped logits."""
    torch.manual_seed(0)
    named = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>", "audio": "<|audio|>"}
    controls = ["<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", *named.values()]
    tokenizer = _tokenizer(controls, "<turn|>", ["thought"])
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(GEMMA4_TEMPLATE)
    Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70).save_pretrained(folder)
    heads = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    whole = {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    layers = {"num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention", *["full_attention"] * 2]}
    layers |= {"sliding_window": 30, "num_kv_shared_layers": 1, "use_bidirectional_attention": "vision"}
    words = {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "pad_token_id": 3}
    words |= {"hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0, "tie_word_embeddings": False}
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "position_embedding_size": 160}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12, "initializer_range": 0.2}
    config = hf.Gemma4Config(
        text_config=TEXT | heads | whole | layers | words,
        vision_config=vision | {"patch_size": 4, "pooling_kernel_size": 2},
        tie_word_embeddings=False,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in named.items()},
    )
    model = hf.Gemma4ForConditionalGeneration(config)
    model.lm_head.weight.data[[token for token in range(len(tokenizer)) if not tokenizer.decode(token).isalnum()]] = 0
    return _save(model, folder, tokenizer.eos_token_id, dtype)


def save_glm4v(folder, dtype=torch.float32, kind="Glm4v", **text):
    torch.manual_seed(0)
    markers = {
        "image": "<|image|>",
        "video": "<|video|>",
        "image_start": "<|begin_of_image|>",
        "image_end": "<|end_of_image|>",
    }
    tokenizer = _tokenizer(
        ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", *markers.values()], "<|user|>"
    )
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(GLM_TEMPLATE)
    Glm4vImageProcessorPil(size={"shortest_edge": 112 * 112, "longest_edge": 2 * 28 * 28 * 100}).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
    heads = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(hf, f"{kind}Config")(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, "pad_token_id": None, **heads, **TEXT}
        | text,
        vision_config={"depth": 1, "num_heads": 2, "image_size": 56, "out_hidden_size": 128, "initializer_range": 0.1}
        | _TOWER,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in markers.items()},
    )
    return _save(getattr(hf, f"{kind}ForConditionalGeneration")(config), folder, tokenizer.eos_token_id, dtype)


SAVERS = {
    "idefics3": save_idefics3,
    "qwen2_vl": save_qwen2_vl,
    "qwen2_5_vl": _qwen("Qwen2_5_VL", {}, _TOWER | {"depth": 2, "window_size": 56, "fullatt_block_indexes": [1]}),
    "qwen3_vl": save_qwen3_vl,
    "qwen3_vl_moe": _qwen("Qwen3VLMoe", _QWEN3 | _EXPERTS, _DEEPSTACK),
    "qwen3_5": _qwen("Qwen3_5", _RECURRENT, _TOWER | {"num_position_embeddings": 16}),
    "qwen3_5_moe": _qwen(
        "Qwen3_5Moe",
        _RECURRENT | _EXPERTS | {"shared_expert_intermediate_size": 24},
        _TOWER | {"num_position_embeddings": 16},
    ),
    "glm4v": save_glm4v,
    "internvl": save_internvl,
    "gemma3": save_gemma3,
    "gemma4": save_gemma4,
}
