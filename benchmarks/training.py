"""`tvc train` beside a stock `Trainer` fine-tune: the same examples, epochs, batch and precision, in whole processes.

The peer cannot pool, so its look is the image again, as in the paper's own trainer. With `--policy none` both sides
see exactly the same tokens.
"""

import json
import tempfile
from pathlib import Path

from shared import SMOLVLM, Row, run_contestant, run_process, serve_contestants

BRIDGE = "\nLet me see the image again:"


def rows(count=4):
    """Three epochs in batches of four drawn problems, on one tile an image."""
    for title, policy, questions in (("with looks, 4 problems an image", "auto", 4), ("plain, 1 an image", "none", 1)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            drawing = ["--count", count, "--questions-per-image", questions]
            run_process("-m", "tvc", "synth", *drawing, "--out", folder / "drawn")
            run_process("-m", "tvc", "curate", folder / "drawn", "--out", folder / "data")
            flags = ["--recipe", "laptop", "--epochs", 3, "--policy", policy, "--json"]
            output, seconds, mebibytes = run_process(
                "-m", "tvc", "train", folder / "data", "--out", folder / "ours", *flags
            )
            theirs = run_contestant(__file__, "contestant", folder=name, looks=policy != "none")
        losses = f"first loss {json.loads(output)['first_loss']:.3f} / {theirs['result']:.3f}"
        memory = f"{mebibytes} / {theirs['peak_mib']}"
        yield Row(f"train, {count} problems, {title}", seconds, "Trainer", theirs["process_s"], None, losses, memory)


def contestant(folder, looks):
    import torch
    import transformers as hf
    from PIL import Image

    data = Path(folder) / "data"
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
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
        num_train_epochs=3,
        per_device_train_batch_size=1,  # four a pass are no faster on a CPU
        gradient_accumulation_steps=4,
        learning_rate=1e-4,
        lr_scheduler_type="cosine",
        warmup_steps=1,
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
