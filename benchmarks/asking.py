"""One `tvc ask` from a cold process, beside a `transformers` script. vLLM takes longer than either just to start."""

import json
import tempfile
from pathlib import Path

from machine import job_floor
from shared import BRIDGE, DESCRIBE, SMOLVLM, Row, draw_chart, entry, run_tvc, serve_contestants, tvc_entry, usual_dtype
from turns import take_turns


def script(path, dtype, tokens, cut):
    """The reply's ids. After `cut` tokens it takes the paper's look: the image moves there, pooled 4x4."""
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_grad_enabled(False)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype)
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    encode = processor.tokenizer.encode

    def prompt(*content):
        message = {"role": "user", "content": [*content, {"type": "text", "text": DESCRIBE}]}
        return processor.apply_chat_template([message], add_generation_prompt=True)

    def generate(ids, cells, most):
        ids = torch.tensor([ids])
        embeddings = model.get_input_embeddings()(ids)
        embeddings[ids == model.config.image_token_id] = cells
        return model.generate(inputs_embeds=embeddings, max_new_tokens=most, do_sample=False)[0].tolist()

    inputs = processor(text=prompt({"type": "image"}), images=[Image.open(path)], return_tensors="pt")
    cells = model.model.get_image_features(inputs.pixel_values).pooler_output[0].view(64, -1)
    draft = generate(inputs.input_ids[0].tolist(), cells, tokens)
    if cut is None:
        return draft
    look = encode(f"{BRIDGE}<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>")
    pooled = cells.view(2, 4, 2, 4, -1).mean((1, 3)).flatten(0, 1)
    return draft[:cut] + generate(encode(prompt()) + draft[:cut] + look, pooled, tokens - cut)


def rows(first_seed):
    """The script is told where tvc's look fell, which costs it nothing."""
    for title, policy, tokens in (("16 tokens", "none", 16), ("a long reply with the paper's look", "paper", 512)):
        with tempfile.TemporaryDirectory() as scratch:
            draw_chart(first_seed)[0].save(path := Path(scratch, "chart.png"))
            flags = f"--device cpu --max-image-tokens 64 --policy {policy} --max-new-tokens {tokens} --json"
            words = ["ask", path, DESCRIBE, "--model", SMOLVLM, *flags.split()]
            reply = json.loads(run_tvc(*words)["output"])
            cut = next((look["token_index"] for look in reply["looks"]), None)
            peer = entry(__file__, "script", path=str(path), dtype=usual_dtype(), tokens=tokens, cut=cut)
            take_turns(peer)  # so that it too has run once
            ours, theirs = take_turns(tvc_entry(*words), peer)
        work, written = ours["result"], f"{reply['usage']['completion_tokens']} / {len(theirs['result'])} tokens"
        floor, memory = job_floor(1, work["tokens"], work["sampled"]), f"{ours['peak_mib']} / {theirs['peak_mib']}"
        yield Row(f"ask, {title}", ours["seconds"], "transformers", theirs["seconds"], floor, written, memory)


if __name__ == "__main__":
    serve_contestants(globals())
