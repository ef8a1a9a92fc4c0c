"""`tvc train` beside a stock `Trainer` fine-tune: the same examples, epochs, batch and precision, in whole processes.

The peer cannot pool, so its look is the image again, as in the paper's own trainer. With `--policy none` both sides
see exactly the same tokens.
"""

import json
import tempfile
from pathlib import Path

from machine import job_floor
from shared import BRIDGE, SMOLVLM, Row, command_line, entry, run_tvc, serve_contestants, usual_dtype
from turns import FIRST_SHARE, take_turns

_EPOCHS = 3


def rows(count):
    """Three epochs in batches of four drawn problems, on one tile an image."""
    for title, policy, questions in (("with looks, 4 problems an image", "auto", 4), ("plain, 1 an image", "none", 1)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            drawing = ["--count", count, "--questions-per-image", questions]
            run_tvc("synth", *drawing, "--out", folder / "drawn")
            run_tvc("curate", folder / "drawn", "--out", folder / "data")
            flags = ["--recipe", "laptop", "--epochs", _EPOCHS, "--policy", policy, "--json"]
            ours, theirs = take_turns(
                entry(__file__, "tvc_train", words=list(map(str, [folder / "data", "--out", folder / "ours", *flags]))),
                entry(__file__, "contestant", folder=name, looks=policy != "none", dtype=usual_dtype()),
            )
            floor = _floor(folder, policy != "none")
        losses = f"first loss {json.loads(ours['output'])['first_loss']:.3f} / {theirs['result']:.3f}"
        memory = f"{ours['peak_mib']} / {theirs['peak_mib']}"
        job = f"train, {count} problems, {title}"
        yield Row(job, ours["seconds"], f"Trainer, {usual_dtype()}", theirs["seconds"], floor, losses, memory)


def _floor(folder, looks):
    """Each image once, and three products for each weight and token. Only the reply reaches the output matrix."""
    from tokenizers import Tokenizer

    traces, log = (
        [json.loads(line) for line in (folder / name).open()] for name in ("data/traces.jsonl", "ours/log.jsonl")
    )
    replies = [row["response"] + row["caption"] * looks for row in traces]
    supervised = _EPOCHS * sum(map(len, Tokenizer.from_pretrained(SMOLVLM).encode_batch(replies)))
    images = len({row["images"][0] for row in traces})
    return job_floor(images, 3 * sum(step.get("tokens", 0) for step in log), 3 * supervised)


def tvc_train(words):
    from tvc.cli.main import tune_process

    tune_process()
    from tvc.train import loop

    loop._AT_RISK_S /= FIRST_SHARE  # a long run saves a checkpoint, and its clock also runs in the peer's turns
    command_line(["train", *words])


def contestant(folder, looks, dtype):
    import torch
    import transformers as hf
    from PIL import Image

    data = Path(folder) / "data"
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False).to(getattr(torch, dtype))
    ignored = processor.tokenizer.convert_tokens_to_ids(["<image>", "<fake_token_around_image>", "<global-img>"])

    def collate(rows):
        texts, images = [], []
        for row in rows:
            look, reply = row["looks"][0], row["response"]
            if looks:
                reply = (
                    f"{reply[: look['text_offset']]}{BRIDGE}<image>\n{look['caption']}{reply[look['text_offset'] :]}"
                )
            asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}]
            texts.append(
                f"{processor.apply_chat_template(asked, add_generation_prompt=True)} {reply}<end_of_utterance>"
            )
            images.append([Image.open(data / row["images"][0]).convert("RGB")] * (1 + looks))
        batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
        ids = batch["input_ids"]
        # The reply begins after the question's end token, a line break and the three tokens of "Assistant:".
        in_reply = (ids == processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")).int().argmax(1)[:, None] + 5
        supervised = (torch.arange(ids.shape[1]) >= in_reply) & batch["attention_mask"].bool()
        return {**batch, "labels": ids.masked_fill(~supervised | torch.isin(ids, torch.tensor(ignored)), -100)}

    arguments = hf.TrainingArguments(
        Path(folder) / "peer",
        num_train_epochs=_EPOCHS,
        per_device_train_batch_size=1,  # four a pass are no faster on a CPU
        gradient_accumulation_steps=4,
        learning_rate=1e-4,
        lr_scheduler_type="cosine",
        warmup_steps=1,
        use_cpu=True,
        bf16=dtype == "bfloat16",
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_steps=1,
        remove_unused_columns=False,
        report_to=[],
    )
    examples = [json.loads(line) for line in (data / "traces.jsonl").open()]
    trainer = hf.Trainer(model, arguments, collate, examples)
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[0]["loss"]


if __name__ == "__main__":
    serve_contestants(globals())
