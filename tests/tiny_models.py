"""Tiny random checkpoints of the real architectures, saved as the hub's are."""

import json

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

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
# Sizes that are not multiples of the kernels' 16 lanes, and weights large enough for attention to matter.
TEXT = {"num_hidden_layers": 2, "intermediate_size": 72, "max_position_embeddings": 2048, "initializer_range": 0.2}


def _tokenizer(controls, end):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(controls)
    backend.add_tokens(["<think>", "</think>"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end)


def _save(model, folder, end_id, dtype):
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start as zeros and norms as ones, which would hide their absence
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.lm_head.weight.data[[end_id, -2, -1]] = 0  # no end and no think tags, so that replies are long
    model.generation_config = hf.GenerationConfig(eos_token_id=end_id, pad_token_id=end_id, do_sample=True, top_k=1)
    model.to(dtype).save_pretrained(folder)
    return folder


def save_idefics3(folder, dtype=torch.float32):
    torch.manual_seed(0)
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    controls = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    tokenizer = _tokenizer(controls, "<end_of_utterance>")
    images = Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48})
    hf.Idefics3Processor(images, tokenizer, image_seq_len=36, chat_template=IDEFICS_TEMPLATE).save_pretrained(folder)
    heads = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2}
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **heads, **TEXT},
        vision_config={"image_size": 48, "patch_size": 4, "initializer_range": 0.2, **vision},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.eos_token_id,
    )
    return _save(hf.Idefics3ForConditionalGeneration(config), folder, tokenizer.eos_token_id, dtype)


def save_qwen2_vl(folder, dtype=torch.float32, tied=False, **sizes):
    torch.manual_seed(0)
    markers = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = _tokenizer(["<|im_start|>", "<|im_end|>", *(f"<|{name}|>" for name in markers.values())], "<|im_end|>")
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": QWEN_TEMPLATE}))
    Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=28 * 28 * 100).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    heads = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    vision = {"depth": 1, "embed_dim": 32, "num_heads": 2, "initializer_range": 0.1}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = hf.Qwen2VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, **heads, **ends, **TEXT} | sizes,
        vision_config={**vision, "hidden_size": (heads | sizes)["hidden_size"]},
        tie_word_embeddings=tied,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in markers.items()},
    )
    return _save(hf.Qwen2VLForConditionalGeneration(config), folder, tokenizer.eos_token_id, dtype)


SAVERS = {"idefics3": save_idefics3, "qwen2_vl": save_qwen2_vl}
