"""What `tvc diagnose` costs.

python benchmarks/diagnosis.py speed    # beside a batched transformers script that does only the removal study
python benchmarks/diagnosis.py memory   # measuring an 8,000-token chain, beside decoding at that length
"""

import json
import tempfile
from pathlib import Path

from shared import SMOLVLM, draw_chart, main, print_table, run_contestant, run_process, write_charts

CUTS, DESCRIPTION_TOKENS, ANSWER_TOKENS, BATCH = 8, 96, 32, 32


def removal_with_transformers(problems):
    """The description with the image, each cut finished without it, and every description's cued answer."""
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_grad_enabled(False)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    tokenizer, end = processor.tokenizer, model.generation_config.eos_token_id
    rows = [json.loads(line) for line in Path(problems).read_text().splitlines()]

    def prompt(*content):
        message = {"role": "user", "content": [*content, {"type": "text", "text": "Describe the image in detail."}]}
        return processor.apply_chat_template([message], add_generation_prompt=True)

    def generate(sequences, tokens, stops, cells=None):
        replies = []
        for start in range(0, len(sequences), BATCH):
            batch = tokenizer.pad(
                {"input_ids": sequences[start : start + BATCH]}, padding_side="left", return_tensors="pt"
            )
            embeddings = model.get_input_embeddings()(batch.input_ids)
            if cells is not None:
                embeddings[batch.input_ids == model.config.image_token_id] = cells[start : start + BATCH].flatten(0, 1)
            settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": stops, "pad_token_id": end}
            replies += model.generate(
                inputs_embeds=embeddings, attention_mask=batch.attention_mask, **settings
            ).tolist()
        return [reply[: next((at for at, token in enumerate(reply) if token in stops), None)] for reply in replies]

    def answers(opening, chains, cells=None):
        cues = [tokenizer.encode(f"\nQuestion: {row['question']}\nAnswer:") for row in rows]
        sequences = [opening + chain + cue for chain, cue in zip(chains, cues, strict=True)]
        return generate(sequences, ANSWER_TOKENS, [end, *tokenizer.encode("\n")], cells)

    images = [[Image.open(Path(problems).with_name(row["image"]))] for row in rows]
    inputs = processor(text=[prompt({"type": "image"})] * len(rows), images=images, return_tensors="pt")
    cells = torch.stack([model.model.get_image_features(tile[None]).pooler_output[0] for tile in inputs.pixel_values])
    seeing, blind = inputs.input_ids[0].tolist(), tokenizer.encode(prompt())
    chains = generate([seeing] * len(rows), DESCRIPTION_TOKENS, [end], cells)
    results = [list(zip(chains, answers(seeing, chains, cells), strict=True))]
    for k in range(CUTS):
        kept = [chain[: k * len(chain) // CUTS] for chain in chains]
        # At k = 0 every problem has the same prompt, so one description serves all.
        starts = [blind + start for start in kept[: None if k else 1]]
        endings = generate(starts, DESCRIPTION_TOKENS - min(map(len, kept)), [end]) * (1 if k else len(rows))
        finished = [(start + ending)[:DESCRIPTION_TOKENS] for start, ending in zip(kept, endings, strict=True)]
        results.append(list(zip(finished, answers(blind, finished), strict=True)))
    return {"ids": [[chain + answer for chain, answer in column] for column in zip(*results, strict=True)]}


def long_chain(observe):
    import random

    import tvc
    from tvc.diagnose.reliance import measure
    from tvc.engine.protocol import Request
    from tvc.jobs import run
    from tvc.trace import Stretch

    model = tvc.load(SMOLVLM, device="cpu")
    layout = model.lay_out(tvc.Problem("Describe it.", draw_chart(0)[0]), tvc.Options(max_image_tokens=64))
    trace = tvc.Trace((Stretch("", tuple(random.Random(0).choices(range(20, 49_000), k=8000))),))
    if observe:
        assert len(run(measure(model.engine, layout, trace, [50]), model.engine.step).attention) == 8000
    else:  # decoding's memory peaks at its last tokens
        with model.engine.generate(Request(layout.context(trace), 8)) as continuation:
            while not continuation.ended:
                model.engine.step()
    return {}


def contestant(name, **job):
    return {"transformers": removal_with_transformers, "long": long_chain}[name](**job)


def compare(what: str, *, charts: int = 32):
    """`what` is speed or memory."""
    if what == "memory":
        results = {
            name: run_contestant(__file__, name="long", observe=name != "decoding")
            for name in ("decoding", "measuring")
        }
        print_table(["8,000 tokens", "peak MiB"], [(name, result["peak_mib"]) for name, result in results.items()])
        return
    from tvc import Trace

    with tempfile.TemporaryDirectory() as scratch:
        problems, out = write_charts(Path(scratch), charts), Path(scratch, "run")
        options = [
            "--prompt",
            "describe",
            "--max-image-tokens",
            64,
            "--max-new-tokens",
            DESCRIPTION_TOKENS + ANSWER_TOKENS,
        ]
        _, seconds, mebibytes = run_process(
            "-m", "tvc", "diagnose", problems, "--out", out, "--model", SMOLVLM, *options
        )
        theirs = run_contestant(__file__, name="transformers", problems=str(problems))
        equal = 0
        for record in map(json.loads, (out / "traces.jsonl").read_text().splitlines()):
            ours = [Trace.from_record(trace).token_ids for trace in (record["trace"], *record["cuts"])]
            # The two end an answer at slightly different line breaks, so one may be the start of the other.
            equal += sum(
                a[: len(b)] == b[: len(a)] for a, b in zip(ours, theirs["ids"][int(record["id"]) - 1], strict=True)
            )
    rows = [("tvc, all measures and the report", seconds, mebibytes, "")]
    rows.append(
        ("transformers, removal only", theirs["process_s"], theirs["peak_mib"], f"{equal} of {charts * (CUTS + 1)}")
    )
    print_table([f"{charts} charts", "seconds", "peak MiB", "responses that agree"], rows)


if __name__ == "__main__":
    main(compare, contestant)
