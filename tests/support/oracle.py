"""Stock `transformers` on a sequence rebuilt from a trace, using none of tvc's layout, pooling or positions."""

import inspect
import re
from itertools import count
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.glm4v.image_processing_pil_glm4v import Glm4vImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tvc.core.trace import Look, Segment


def noise_image(seed, size=(190, 140)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def pooled_by_hand(features, kernel):
    rows, columns = range(0, features.shape[1], kernel), range(0, features.shape[2], kernel)
    cells = [[features[:, r : r + kernel, c : c + kernel].mean((1, 2)) for c in columns] for r in rows]
    return torch.stack([torch.stack(row, 1) for row in cells], 1)


def cut(image, box):
    left, top, right, bottom = np.round(np.array(box) * (image.size * 2), 6)
    return image.crop((int(left), int(top), int(np.ceil(right)), int(np.ceil(bottom))))


class Oracle:
    def __init__(self, folder, **loading):
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **loading)
        self.model.requires_grad_(False)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.template = hf.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
        self.kind = self.model.config.model_type
        # A recurrent layer sums in another order in a chunk than token by token.
        self.tolerance = 2e-3 if self.kind.startswith("qwen3_5") else 2e-4
        self.is_qwen = self.kind.startswith(("qwen", "glm"))  # GLM has the same grid and positions
        # The whole processors of these need torchvision, for videos.
        others = {
            "internvl": GotOcr2ImageProcessorPil,
            "gemma4": Gemma4ImageProcessorPil,
            "glm4v": Glm4vImageProcessorPil,
        }
        self.kind = "glm4v" if self.kind.startswith("glm") else self.kind
        images_only = others.get(self.kind, self.is_qwen and Qwen2VLImageProcessorPil)
        self.processor = (
            images_only.from_pretrained(folder)
            if images_only
            else hf.AutoProcessor.from_pretrained(folder, backend="pil")
        )
        self.cell = self.tokenizer.decode(self.model.config.image_token_id)
        usual = "<|vision_start|><|image_pad|><|vision_end|>" if self.is_qwen else self.cell
        self.marker = {"gemma3": "<start_of_image>", "glm4v": "<|begin_of_image|><|image|><|end_of_image|>"}.get(
            self.kind, usual
        )

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, question, images):
        content = [{"type": "image"}] * images + [{"type": "text", "text": question}]
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=True,
        )

    def inputs(self, question, images):
        """What the stock processor gives `generate`."""
        text = self.prompt(question, len(images))
        if not images:
            return {"input_ids": torch.tensor([self.ids(text)])}
        if self.kind == "internvl":
            pixels = self.processor(images=images, crop_to_patches=True, return_tensors="pt")
            counts = iter(pixels["num_patches"] * self.model.config.image_seq_length)
            text = re.sub(self.cell, lambda _: f"<img>{self.cell * next(counts)}</img>", text)
            return {"input_ids": torch.tensor([self.ids(text)]), "pixel_values": pixels["pixel_values"]}
        if self.kind == "gemma4":
            pixels = dict(self.processor(images=images, return_tensors="pt"))
            counts = iter(pixels.pop("num_soft_tokens_per_image"))
            text = re.sub(re.escape(self.cell), lambda cell: f"<|image>{cell[0] * next(counts)}<image|>", text)
            ids = torch.tensor([self.ids(text)])
            return {"input_ids": ids, "mm_token_type_ids": (ids == self.model.config.image_token_id).int(), **pixels}
        if not self.is_qwen:
            return dict(self.processor(text=text, images=[images], return_tensors="pt"))
        pixels = self.processor(images=images, return_tensors="pt")
        counts = iter(pixels["image_grid_thw"].prod(1) // 4)
        ids = torch.tensor([self.ids(re.sub(re.escape(self.cell), lambda pad: pad[0] * next(counts), text))])
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.model.config.image_token_id).int(), **pixels}

    def generate(self, question, images, tokens, **settings):
        inputs = self.inputs(question, images)
        placeholders = [self.model.config.image_token_id]
        placeholders += [self.model.config.video_token_id] if self.is_qwen or self.kind == "gemma4" else []
        output = self.model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, suppress_tokens=placeholders, **settings
        )
        return [token for token in output[0, inputs["input_ids"].shape[1] :].tolist() if token != self.end_id]

    def summed_loss(self, question, images, reply):
        inputs = self.inputs(question, images)
        prompt, reply = inputs["input_ids"], torch.tensor([reply])
        for name, filler in (("attention_mask", 1), ("mm_token_type_ids", 0), ("token_type_ids", 0)):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.full_like(reply, filler)], 1)
        inputs["input_ids"] = torch.cat([prompt, reply], 1)
        labels = torch.cat([torch.full_like(prompt, -100), reply], 1)
        return self.model(**inputs, labels=labels).loss * reply.numel()

    @property
    def end_id(self):
        return self.tokenizer.eos_token_id

    def image(self, image, pool, kept=None):
        """(markup, [tiles, H, W, D] features, with any DeepStack maps beside them)."""
        inputs = self.inputs("?", [image])
        grid = [inputs[name] for name in ("image_grid_thw", "image_position_ids") if name in inputs]
        output = self.model.model.get_image_features(inputs["pixel_values"], *grid)
        maps = [output.pooler_output, *output.get("deepstack_features", ())]
        features = torch.cat([torch.vstack(list(each)) for each in maps], 1)
        if self.is_qwen:
            shape = (1, *(grid[0][0, 1:] // 2).tolist())
        elif self.kind == "gemma4":
            shape = (1, *((grid[0][0].amax(0).flip(0) + 1) // 2).tolist())
        else:
            tiles = inputs["pixel_values"].shape[:-3].numel()
            shape = (tiles, *[int((len(features) // tiles) ** 0.5)] * 2)
        features = pooled_by_hand(features.view(*shape, -1), pool)
        if self.is_qwen or self.kind in ("internvl", "gemma4"):
            markup = {"internvl": f"<img>{self.cell}</img>", "gemma4": f"<|image>{self.cell}<image|>"}.get(
                self.kind, self.marker
            )
            markup = markup.replace(self.cell, self.cell * features[..., 0].numel())
        else:
            markup = self.tokenizer.decode(self.processor(text=self.marker, images=[[image]])["input_ids"][0])
            markup = re.sub(f"({self.cell})+", self.cell * features[0, ..., 0].numel(), markup)
        if kept:
            indices = count()
            markup = re.sub(re.escape(self.cell), lambda cell: cell[0] * (next(indices) in kept), markup)
        return markup, features

    def rebuild(self, question, images, parts, without_images=False):
        """(ids, each image's features and kept cells) of the sequence that follows from `parts`."""
        if parts and getattr(parts[0], "place", "") == "prompt":
            crops = [cut(images[view.image], view.box) for view in parts[0].views]
            return self.rebuild(question, [*images, *crops], parts[1:], without_images)
        moved = [part for part in parts if isinstance(part, Look) and part.place == "move"]
        ids, features = [], []

        def add(text, shown, pool, kept=None):
            kept = kept[: len(shown)] if kept else [None] * len(shown)
            views = [self.image(image, pool, own) for image, own in zip(shown, kept, strict=True)]
            markups = iter(markup for markup, _ in views)
            ids.extend(self.ids(re.sub(re.escape(self.marker), lambda _: next(markups), text)))
            features.extend((cells, own) for (_, cells), own in zip(views, kept, strict=True))

        in_prompt = [] if moved or without_images else images
        add(self.prompt(question, len(in_prompt)), in_prompt, 1)
        for part in parts:
            if isinstance(part, Segment):
                ids.extend(part.ids)
            elif not isinstance(part, Look):
                ids.extend(self.ids(part.text))
            else:
                blanks = [Image.new("RGB", image.size, "white") for image in images]
                own = part.select and not part.cells  # a selector of boxes, where the others show every image
                shown = {
                    "image": [cut(images[view.image], view.box) for view in part.views] if own else images,
                    "blank": blanks,
                    "nothing": [],
                }[part.show]
                shown = [] if without_images or (moved and part is not moved[-1]) else shown
                add(self._look_markup(part, self.marker * len(shown)), shown, part.pool, part.cells)
        return ids, features

    def _look_markup(self, look, markers):
        if look.place != "turn":
            return ("\n" if look.bridge else "") + look.bridge + markers
        if self.kind == "glm4v":
            return f"<|user|>\n{look.bridge}{markers}<|assistant|>\n"
        if self.kind == "gemma4":
            return f"<turn|>\n<|turn>user\n{look.bridge}{markers}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
        if self.kind == "gemma3":
            return f"<end_of_turn>\n<start_of_turn>user\n{look.bridge}{markers}<end_of_turn>\n<start_of_turn>model\n"
        if self.kind == "internvl":
            markers = markers.replace(self.marker, f"{self.marker}\n")
        if self.is_qwen or self.kind == "internvl":
            return f"<|im_end|>\n<|im_start|>user\n{look.bridge}{markers}<|im_end|>\n<|im_start|>assistant\n"
        return f"<end_of_utterance>\nUser: {look.bridge}{markers}<end_of_utterance>\nAssistant:"

    def forward(self, ids, features, **settings):
        ids = torch.tensor([ids])
        if not features:
            return self.model(input_ids=ids, position_ids=torch.arange(ids.shape[1])[None], **settings)
        width = self.model.get_input_embeddings().embedding_dim
        shown = [cells.flatten(0, 2)[list(kept) if kept else ...].split(width, 1) for cells, kept in features]
        first, *deepstack = zip(*shown, strict=True)
        # Older versions of transformers take features whole, and newer ones image by image.
        by_image = "mm_encoder_outputs" in inspect.signature(self.model.model.forward).parameters
        encoded = BaseModelOutputWithPooling(
            pooler_output=first
            if self.is_qwen or self.kind == "gemma4" or (by_image and self.kind == "idefics3")
            else torch.cat(first)
        )
        encoded.deepstack_features = deepstack if by_image else list(map(torch.cat, deepstack))
        if self.is_qwen:
            settings["position_ids"] = self._grid_positions(ids[0].tolist(), features)
        if name := {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}.get(self.kind):
            settings[name] = (ids == self.model.config.image_token_id).int()
        with patch.object(self.model.model, "get_image_features", return_value=encoded):
            return self.model(input_ids=ids, pixel_values=torch.empty(0), **settings)

    def _grid_positions(self, ids, features):
        """The stock positions of the sequence with whole images, without those of the cells that were dropped."""
        cell, whole, present, images = self.model.config.image_token_id, [], [], iter(features)
        for token, before in zip(ids, [None, *ids], strict=False):
            if token != cell:
                whole.append(token)
                present.append(True)
            elif before != cell:
                cells, kept = next(images)
                whole += [cell] * cells[..., 0].numel()
                present += [not kept or index in kept for index in range(cells[..., 0].numel())]
        whole = torch.tensor([whole])
        grids = torch.tensor([[1, 2 * cells.shape[1], 2 * cells.shape[2]] for cells, _ in features])
        positions, _ = self.model.model.get_rope_index(
            whole, mm_token_type_ids=(whole == cell).int(), image_grid_thw=grids
        )
        return positions[..., torch.tensor(present)]
