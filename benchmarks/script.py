"""The peer for whole jobs: what a careful user would write on `transformers`, in tvc's precision.

It batches, encodes each image once for all that one policy needs, and never decodes a kept token twice.
"""

import json
from pathlib import Path

import torch
from PIL import Image
from shared import ANSWER_TOKENS, DESCRIBE, DESCRIPTION_TOKENS, SMOLVLM, serve_contestants
from transformers import AutoModelForImageTextToText, AutoProcessor

_BATCH = 32
_BRIDGE = "\nLet me see the image again:"


class Script:
    def __init__(self, problems, all_tiles=False):
        torch.set_grad_enabled(False)
        self.model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        self.processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=all_tiles)
        self.tokenizer, self.end = self.processor.tokenizer, self.model.generation_config.eos_token_id
        self.rows = [json.loads(line) for line in Path(problems).read_text().splitlines()]
        self.paths = [Path(problems).with_name(row["image"]) for row in self.rows]
        self.blind = self.tokenizer.encode(self._prompt())

    def _prompt(self, *content):
        message = {"role": "user", "content": [*content, {"type": "text", "text": DESCRIBE}]}
        return self.processor.apply_chat_template([message], add_generation_prompt=True)

    def see(self):
        """(the prompt, each problem's [tiles, 64, D] features). All charts have one size, and so one prompt."""
        texts, images = [self._prompt({"type": "image"})] * len(self.paths), [[Image.open(each)] for each in self.paths]
        inputs = self.processor(text=texts, images=images, return_tensors="pt")
        encode = self.model.model.get_image_features
        cells = [
            torch.cat([encode(tile[None, None]).pooler_output[0].view(1, 64, -1) for tile in tiles])
            for tiles in inputs.pixel_values
        ]
        return inputs.input_ids[0].tolist(), cells

    def generate(self, sequences, tokens, cells=None, stops=(), **sampling):
        replies, stops = [], [self.end, *stops]
        for start in range(0, len(sequences), _BATCH):
            some = {"input_ids": sequences[start : start + _BATCH]}
            batch = self.tokenizer.pad(some, padding_side="left", return_tensors="pt")
            embeddings = self.model.get_input_embeddings()(batch.input_ids)
            if cells:
                features = torch.cat([each.flatten(0, -2) for each in cells[start : start + _BATCH]])
                embeddings[batch.input_ids == self.model.config.image_token_id] = features
            settings = {"max_new_tokens": tokens, "eos_token_id": stops, "pad_token_id": self.end, "do_sample": False}
            inputs = {"inputs_embeds": embeddings, "attention_mask": batch.attention_mask}
            replies += self.model.generate(**inputs, **settings | sampling).tolist()
        return [reply[: next((at for at, token in enumerate(reply) if token in stops), None)] for reply in replies]

    def answer(self, contexts, cells=None, rows=None, **sampling):
        cues = [self.tokenizer.encode(f"\nQuestion: {row['question']}\nAnswer:") for row in rows or self.rows]
        sequences = [context + cue for context, cue in zip(contexts, cues, strict=True)]
        return self.generate(sequences, ANSWER_TOKENS, cells, self.tokenizer.encode("\n"), **sampling)

    def reason(self, tokens, place=None, shows=True, cuts=()):
        """(contexts, their features, chains) under one policy. `cuts` are where tvc's looks fell, or None."""
        seeing, cells = self.see()
        chains = self.generate([seeing] * len(cells), tokens, cells)
        contexts = [seeing + chain for chain in chains]
        if not (looking := [index for index, cut in enumerate(cuts) if cut is not None]):
            return contexts, cells, chains
        markup = self.tokenizer.decode(seeing).removeprefix("<|im_start|>User:").partition(DESCRIBE)[0]
        look = self.tokenizer.encode(_BRIDGE + markup.replace("<image>" * 64, "<image>" * 4) * shows)
        for index in looking:
            whole = cells[index].flatten(0, 1)
            pooled = whole.view(-1, 2, 4, 2, 4, whole.shape[1]).mean((2, 4)).flatten(0, 2)
            cells[index] = torch.cat([whole] * (place != "move") + [pooled] * shows)
            contexts[index] = (self.blind if place == "move" else seeing) + chains[index][: cuts[index]] + look
        left = tokens - min(cuts[index] for index in looking)
        endings = self.generate([contexts[index] for index in looking], left, [cells[index] for index in looking])
        for index, ending in zip(looking, endings, strict=True):
            contexts[index] += ending[: tokens - cuts[index]]
            chains[index] = (chains[index][: cuts[index]] + ending)[:tokens]
        return contexts, cells, chains


def ask(problems, all_tiles, tokens, cuts):
    return Script(problems, all_tiles).reason(tokens, "move", cuts=cuts)[2]


def evaluate(problems, policies):
    """One policy after another, each as (place, whether it shows the image, cuts)."""
    script, responses = Script(problems), []
    for policy in policies:
        contexts, cells, chains = script.reason(DESCRIPTION_TOKENS, *policy)
        responses += [chain + answer for chain, answer in zip(chains, script.answer(contexts, cells), strict=True)]
    return responses


def diagnose(problems, cuts):
    """Only the removal study: the whole response, then each cut finished without the image."""
    script = Script(problems)
    contexts, cells, chains = script.reason(DESCRIPTION_TOKENS)
    responses = [chain + answer for chain, answer in zip(chains, script.answer(contexts, cells), strict=True)]
    for k in range(cuts):
        kept = [chain[: k * len(chain) // cuts] for chain in chains]
        # At k = 0 every problem has the same prompt, so one description serves all.
        starts = [script.blind + start for start in kept[: None if k else 1]]
        endings = script.generate(starts, DESCRIPTION_TOKENS - min(map(len, kept))) * (1 if k else len(kept))
        finished = [(start + ending)[:DESCRIPTION_TOKENS] for start, ending in zip(kept, endings, strict=True)]
        answers = script.answer([script.blind + chain for chain in finished])
        responses += [chain + answer for chain, answer in zip(finished, answers, strict=True)]
    return responses


def distill(problems, samples, tokens):
    """The greedy replies. Every one counts as rejected, so each problem is then sampled."""
    script = Script(problems)
    seeing, cells = script.see()
    greedy = script.generate([seeing] * len(cells), tokens, cells)
    repeated = [each for each in cells for _ in range(samples)]
    drawn = script.generate([seeing] * len(repeated), tokens, repeated, do_sample=True, top_k=0)
    return {"greedy": script.tokenizer.batch_decode(greedy), "tokens": sum(map(len, greedy + drawn))}


if __name__ == "__main__":
    serve_contestants(globals())
