"""Does `--policy none` give `transformers`' own greedy tokens on your images? Checks SmolVLM in float32.

python benchmarks/agreement.py charts/*.png --tokens 64
"""

from pathlib import Path

import cyclopts
import torch
from PIL import Image
from shared import DESCRIBE, SMOLVLM, print_table
from transformers import AutoModelForImageTextToText, AutoProcessor

import tvc

# name: (tvc's budget, the processor's settings)
TILINGS = {"one": (64, {"do_image_splitting": False}), "up to five": (320, {"size": {"longest_edge": 1024}})}


def compare(*images: Path, model: str = SMOLVLM, tokens: int = 64):
    ours = tvc.load(model, dtype="float32")
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).to(ours.device)
    processor = AutoProcessor.from_pretrained(model)
    content = [{"type": "image"}, {"type": "text", "text": DESCRIBE}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    rows = []
    for tiles, (budget, settings) in TILINGS.items():
        problems = [(image, DESCRIBE) for image in images]
        traces = ours.ask_many(problems, policy="none", max_new_tokens=tokens, max_image_tokens=budget)
        equal = 0
        for image, trace in zip(images, traces, strict=True):
            inputs = processor(text=prompt, images=[[Image.open(image)]], return_tensors="pt", **settings)
            output = stock.generate(**inputs.to(ours.device), max_new_tokens=tokens, do_sample=False)
            expected = output[0, inputs.input_ids.shape[1] :].tolist()
            ended = trace.token_ids + [stock.generation_config.eos_token_id] * (trace.finish_reason == "stop")
            equal += ended == (expected[: len(ended)] if trace.finish_reason == "loop" else expected)
        rows.append((tiles, f"{equal} of {len(images)}", sum(trace.completion_tokens for trace in traces)))
    print_table(["tiles", "equal replies", "tokens"], rows)


if __name__ == "__main__":
    cyclopts.run(compare)
