"""llama.cpp as a peer for raw decoding. Only a build for this machine is a fair one:

pip install llama-cpp-python gguf
"""

import time

import gguf
import llama_cpp
import numpy as np
import psutil


def write_gguf(model, path):
    """The language model's own weights in f16, without a tokenizer."""
    from transformers import AutoModelForImageTextToText

    stock = AutoModelForImageTextToText.from_pretrained(model).requires_grad_(False)
    text, file = stock.config.get_text_config(), gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(text.vocab_size)
    file.add_context_length(text.max_position_embeddings)
    file.add_embedding_length(text.hidden_size)
    file.add_feed_forward_length(text.intermediate_size)
    file.add_block_count(text.num_hidden_layers)
    file.add_head_count(text.num_attention_heads)
    file.add_head_count_kv(text.num_key_value_heads)
    file.add_layer_norm_rms_eps(text.rms_norm_eps)
    file.add_rope_freq_base(text.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, text.num_hidden_layers)
    weights = {f"model.{name}": weight for name, weight in stock.get_decoder().state_dict().items()}
    for name, weight in (weights | {"lm_head.weight": stock.lm_head.weight}).items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, text.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.ndim == 2 else weight.float()
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def time_llama(path, prompts, steps, flash_attention):
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    settings, length = llama_cpp.llama_context_default_params(), len(prompts[0])
    settings.n_seq_max, settings.n_ctx = len(prompts), len(prompts) * (length + steps + 2)
    settings.n_batch = max(length, 512)
    settings.n_threads = settings.n_threads_batch = psutil.cpu_count(logical=False)
    settings.flash_attn_type = int(flash_attention)
    context, batch = (
        llama_cpp.llama_init_from_model(model, settings),
        llama_cpp.llama_batch_init(settings.n_batch, 0, 1),
    )

    def decode(entries):
        """The likeliest token after each wanted one of (sequence, position, token, wanted)."""
        batch.n_tokens = len(entries)
        for row, entry in enumerate(entries):
            batch.seq_id[row][0], batch.pos[row], batch.token[row], batch.logits[row] = entry
            batch.n_seq_id[row] = 1
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (llama_cpp.llama_get_logits_ith(context, row) for row, entry in enumerate(entries) if entry[3])
        return [int(np.ctypeslib.as_array(row, (words,)).argmax()) for row in rows]

    start = time.perf_counter()
    replies = [
        decode([(sequence, at, token, at == length - 1) for at, token in enumerate(prompt)])
        for sequence, prompt in enumerate(prompts)
    ]
    prefill_s, ticks = time.perf_counter() - start, []
    for step in range(steps + 1):
        tokens = decode([(sequence, length + step, reply[-1], True) for sequence, reply in enumerate(replies)])
        replies = [[*reply, token] for reply, token in zip(replies, tokens, strict=True)]
        ticks.append(time.perf_counter())
    return prefill_s, ticks[-1] - ticks[0], [reply[:steps] for reply in replies]
