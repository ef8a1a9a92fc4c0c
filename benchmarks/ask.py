"""Whole `ask` jobs from a cold process, beside a `transformers` script that does the same and must agree.

The script is told where tvc's look fell, which costs it nothing. It encodes each image once, drafts, cuts,
and continues from the pooled image.
"""

import json
import tempfile
import time
from pathlib import Path

from shared import SMOLVLM, draw_chart, main, print_table, run_contestant, run_process

DESCRIBE = "Describe the image in detail."
# name: (charts, tiles, policy, new tokens)
JOBS = {
    "one tile, short reply": (1, "one", "none", 16),
    "one tile, the paper's look": (1, "one", "paper", 512),
    "13 tiles, the paper's look": (1, "all", "paper", 512),
    "32 charts, one tile each": (32, "one", "none", 128),
}


def with_tvc(paths, tiles, policy, tokens):
    import tvc

    model = tvc.load(SMOLVLM, device="cpu")
    start = time.perf_counter()
    options = {"policy": policy, "max_new_tokens": tokens, "max_image_tokens": 64 if tiles == "one" else None}
    traces = model.ask_many([(path, DESCRIBE) for path in paths], **options)
    looks = [look.token_index for look in traces[0].looks]
    return {"job_s": time.perf_counter() - start, "ids": [trace.token_ids for trace in traces], "looks": looks}


def with_transformers(paths, tiles, looks, tokens):
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_grad_enabled(False)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    start = time.perf_counter()

    def prompt(*content):
        message = {"role": "user", "content": [*content, {"type": "text", "text": DESCRIBE}]}
        return processor.apply_chat_template([message], add_generation_prompt=True)

    def generate(ids, cells, count):
        embeddings = model.get_input_embeddings()(ids)
        embeddings[ids == model.config.image_token_id] = cells.flatten(0, -2)
        rows = model.generate(inputs_embeds=embeddings, max_new_tokens=count, do_sample=False).tolist()
        end = model.generation_config.eos_token_id
        return [row[: row.index(end)] if end in row else row for row in rows]

    images, settings = [[Image.open(path)] for path in paths], {"do_image_splitting": tiles == "all"}
    inputs = processor(text=[prompt({"type": "image"})] * len(paths), images=images, return_tensors="pt", **settings)
    cells = torch.cat(list(model.model.get_image_features(inputs.pixel_values).pooler_output))
    replies = generate(inputs.input_ids, cells, tokens)
    for cut in looks:
        tokenizer, kept = processor.tokenizer, replies[0][:cut]
        markup = tokenizer.decode(inputs.input_ids[0]).removeprefix("<|im_start|>User:").partition(DESCRIBE)[0]
        look = "\nLet me see the image again:" + markup.replace("<image>" * 64, "<image>" * 4)
        ids = torch.tensor([tokenizer.encode(prompt()) + kept + tokenizer.encode(look)])
        pooled = cells.view(-1, 2, 4, 2, 4, cells.shape[-1]).mean((2, 4))
        replies = [kept + generate(ids, pooled, tokens - cut)[0]]
    return {"job_s": time.perf_counter() - start, "ids": replies}


def contestant(name, **job):
    return {"tvc": with_tvc, "transformers": with_transformers}[name](**job)


def compare():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for title, (charts, tiles, policy, tokens) in JOBS.items():
            paths = [str(Path(scratch, f"{seed}.png")) for seed in range(charts)]
            for seed, path in enumerate(paths):
                draw_chart(seed)[0].save(path)
            job = {"paths": paths, "tiles": tiles, "tokens": tokens}
            ours = run_contestant(__file__, name="tvc", policy=policy, **job)
            theirs = run_contestant(__file__, name="transformers", looks=ours["looks"], **job)
            cli_s = ""
            if charts == 1:
                budget = ["--max-image-tokens", 64] if tiles == "one" else []
                options = ["--policy", policy, "--max-new-tokens", tokens, "--model", SMOLVLM, "--device", "cpu"]
                output, cli_s, _ = run_process("-m", "tvc", "ask", paths[0], DESCRIBE, *options, *budget, "--json")
                assert json.loads(output)["usage"]["completion_tokens"] == len(ours["ids"][0])
            # tvc stops a loop where the script runs on, so its tokens may be a prefix.
            equal = sum(b[: len(a)] == a for a, b in zip(ours["ids"], theirs["ids"], strict=True))
            written = [sum(map(len, result["ids"])) for result in (ours, theirs)]
            pairs = [f"{ours[key]:.1f} / {theirs[key]:.1f}" for key in ("job_s", "process_s")]
            memory = f"{ours['peak_mib']} / {theirs['peak_mib']}"
            rows.append((title, *pairs, cli_s, memory, "{} / {}".format(*written), f"{equal} of {charts}"))
    print_table(["tvc / transformers", "loaded, s", "process, s", "CLI, s", "peak MiB", "tokens", "equal"], rows)


if __name__ == "__main__":
    main(compare, contestant)
