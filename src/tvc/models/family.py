"""All that differs between model families: how an image is encoded, marked and positioned."""

import json
import pkgutil
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForImageTextToText

from tvc.core.context import Context, Tokens, View
from tvc.core.errors import InputError, first_line
from tvc.core.images import scaled
from tvc.core.thinking import THINK_CLOSE, THINK_OPEN
from tvc.models.chat import Chat
from tvc.models.checkpoint import FAMILIES, Checkpoint
from tvc.models.language import check_supported
from tvc.models.pooling import average_pool
from tvc.models.trained import read_trained_defaults
from tvc.models.weights import load_model, load_without_layers, unloadable
from tvc.options import Switch

# cuDNN's attention is left out: it plans anew for every length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Grid:
    """The shape of an image's features. A cell is one token of the language model, not one patch."""

    height: int  # cells down one tile
    width: int
    tile_rows: int = 0  # tiles besides the overview of the whole image, which comes last
    tile_columns: int = 0
    selected: tuple[int, ...] | None = None  # the cells that are shown, if not all

    @property
    def tiles(self) -> int:
        return self.tile_rows * self.tile_columns + 1

    @property
    def cells(self) -> int:
        return len(self.shown)

    @property
    def shown(self) -> Sequence[int]:
        return self.selected or range(self.tiles * self.height * self.width)

    def pooled(self, kernel: int) -> "Grid":
        return Grid(-(-self.height // kernel), -(-self.width // kernel), self.tile_rows, self.tile_columns)

    def maps(self, values: torch.Tensor) -> list[torch.Tensor]:
        """[..., cells] -> a [..., rows, columns] map of the picture for the overview, and one for all other tiles."""
        tiles = values.new_zeros(*values.shape[:-1], self.tiles, self.height, self.width)
        tiles.flatten(-3)[..., list(self.shown)] = values
        if self.tiles == 1:
            return [tiles[..., 0, :, :]]
        by_row = tiles[..., :-1, :, :].unflatten(-3, (self.tile_rows, self.tile_columns)).transpose(-3, -2)
        return [tiles[..., -1, :, :], by_row.flatten(-2).flatten(-3, -2)]


class Vision(NamedTuple):
    """Two parts of a `transformers` model, which share no weight."""

    encoder: torch.nn.Module  # frozen in training
    connector: torch.nn.Module  # trained


class PackedTokens(NamedTuple):
    ids: torch.Tensor  # [T], with 0 for an image cell
    positions: torch.Tensor  # [T, 3]
    is_cell: torch.Tensor  # [T]
    further_maps: list[torch.Tensor]  # of the cells' features


class Family(ABC):
    image_markup: str  # what the chat template writes for an image
    image_margin = ""  # text on both sides of an image, which is tokenised with its neighbours
    cells_see_ahead = False  # whether attention within an image runs both ways
    enlarges = False  # whether, without a budget, an image gets more tiles than its pixels fill
    fits_float16 = True  # whether its activations do
    tile_tokens = 256  # of a coarse first view, and of a crop
    features_travel: Literal["in the prompt", "as an image"] | None = "in the prompt"  # to vLLM
    logit_cap: float | None = None
    least_tokens: int | None = None  # of an image, where a family can enlarge one to that
    think_tags = (THINK_OPEN, THINK_CLOSE)  # as its vocabulary spells them
    image_token_id: int
    placeholder_ids: tuple[int, ...]  # stand for features, so they are never sampled

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config: Any = AutoConfig.from_pretrained(checkpoint.folder)
        self.text_config = self.config.get_text_config()
        check_supported(self.text_config)
        self.context_length: int = self.text_config.max_position_embeddings
        self.chat = Chat(checkpoint.folder, self.think_tags)
        self.trained = read_trained_defaults(checkpoint.adapter or checkpoint.folder)
        self.image_token_id = self.config.image_token_id
        if self.image_token_id >= len(self.chat.tokenizer):  # without its files, a tokenizer is nearly empty
            raise unloadable(checkpoint, "its tokenizer.json is missing, or is another model's")
        self.placeholder_ids = (self.image_token_id,)
        settings_file = checkpoint.folder / "generation_config.json"
        self._generation = json.loads(settings_file.read_bytes()) if settings_file.exists() else {}
        self.stop_ids = self._stop_ids()

    @abstractmethod
    def native_grid(self, size: tuple[int, int], max_tokens: int | None) -> Grid:
        """The grid that the encoder gives an image of `size`, within the budget if it can be."""

    @abstractmethod
    def markup(self, grid: Grid) -> str:
        """An image's placeholders with the markers around them."""

    @abstractmethod
    def vision(self, model: Any) -> Vision: ...

    @abstractmethod
    def preprocess(self, image: Image.Image, grid: Grid) -> torch.Tensor:
        """What the encoder takes in, on the host."""

    @abstractmethod
    def run_encoder(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor: ...

    def encode(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """What the connector takes in, for all of an image's tiles or some."""
        with sdpa_kernel(ATTENTION_BACKENDS):
            return self.run_encoder(encoder, pixels, grid)

    def encode_together(
        self, encoder: torch.nn.Module, pixels: list[torch.Tensor], grids: list[Grid]
    ) -> list[torch.Tensor]:
        """`encode` for several images. A GPU is idle with one."""
        tiles = self.encode(encoder, torch.cat(pixels), grids[0])
        return list(tiles.split([len(each) for each in pixels]))

    def connect(self, connector: torch.nn.Module, encoded: torch.Tensor) -> torch.Tensor:
        """[..., D] features, cell by cell. Maps that are added after the first layers widen them, D at a time."""
        return connector(encoded)

    def compress(self, view: View, features: torch.Tensor) -> torch.Tensor:
        """[cells, D] of a picture's features, in the order of the view's placeholders."""
        grid, kernel = self.plan(view)
        cells = average_pool(features.view(grid.tiles, grid.height, grid.width, -1), kernel).flatten(0, 2)
        return cells[list(view.cells)] if view.cells else cells

    def decoder_inputs(self, decoder: Any, tokens: PackedTokens) -> dict[str, Any]:
        """Keywords for the stock language model."""
        return {"position_ids": tokens.positions[None, :, 0]}

    def positions(self, ids: Tokens, grid: Grid) -> np.ndarray:
        """[len(ids), axes] rotary positions of an image's tokens, counted from its first marker."""
        return np.arange(len(ids))[:, None]

    def rope_axes(self, frequencies: int) -> list[int]:
        """For each rotary frequency, the axis of the position that turns it."""
        return [0] * frequencies

    def plan(self, view: View) -> tuple[Grid, int]:
        """The grid to encode and the kernel to pool it with. A budget under one tile is met by pooling."""
        grid, kernel = self.native_grid(view.picture.size, view.max_tokens), 1
        while view.max_tokens and grid.pooled(kernel).cells > view.max_tokens:
            kernel += 1
        return grid, kernel * view.pool

    def grid(self, view: View) -> Grid:
        grid, kernel = self.plan(view)
        return replace(grid.pooled(kernel), selected=view.cells)

    def processor_settings(self, view: View) -> dict[str, Any] | None:
        """Those with which the stock processor makes this very view of the picture, if there are any."""
        return {} if self.plan(view) == (self.native_grid(view.picture.size, None), 1) else None

    def size_within(self, size: tuple[int, int], budget: int) -> tuple[int, int] | None:
        """The most pixels with which the stock processor stays within the budget."""

        def is_over(side: int) -> bool:
            return self.native_grid(scaled(size, side), None).cells > budget

        side = bisect_left(range(1, max(size)), True, key=is_over) if is_over(max(size)) else max(size)
        return scaled(size, side) if side and not is_over(side) else None

    @property
    def feature_width(self) -> int:
        further_maps = getattr(self.config.vision_config, "deepstack_visual_indexes", ())
        return self.text_config.hidden_size * (1 + len(further_maps))

    def image_ids(self, view: View) -> Tokens:
        return self.chat.encode(self.markup(self.grid(view)))

    @cached_property
    def markup_ids(self) -> Tokens:
        """The control tokens around and between an image's cells, in the largest tiling."""
        return tuple(sorted(self.chat.control_ids.intersection(self.chat.encode(self.markup(Grid(1, 1, 8, 8))))))

    def count_tokens(self, context: Context) -> int:
        return sum(len(self.image_ids(part) if isinstance(part, View) else part) for part in context)

    def count_weights(self) -> int:
        """Without reading any."""
        with torch.device("meta"):
            return AutoModelForImageTextToText.from_config(deepcopy(self.config)).num_parameters()

    def load_weights(self, dtype: torch.dtype | str) -> Any:
        """The `transformers` model, on the CPU."""
        return load_model(self.checkpoint, dtype)

    def load_without_layers(self) -> Any:
        """The same with only its vision tower and its embeddings."""
        return load_without_layers(self.checkpoint, deepcopy(self.config))

    def published_sampling(self) -> dict[str, Any]:
        """For a thinking model, which loops when decoded greedily: its own settings, if they really sample."""
        usual = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
        own = {name: self._generation[name] for name in usual if self._generation.get(name) is not None}
        is_greedy = own.get("top_k") == 1 or min(own.get("temperature", 1), own.get("top_p", 1)) < 0.1
        return usual if is_greedy or not own else {"temperature": 1.0} | own

    def _configured_end(self) -> Any:
        """As written, since a config class has defaults that belong to another vocabulary."""
        written = json.loads((self.checkpoint.folder / "config.json").read_bytes())
        return written.get("eos_token_id") or written.get("text_config", {}).get("eos_token_id")

    def _stop_ids(self) -> frozenset[int]:
        listed = self._generation.get("eos_token_id", self._configured_end())
        stops = {self.chat.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        # Whatever the files say, a reply ends with the control token that the template puts after one.
        stops.update(token for token in self.chat.around_reply[1][:1] if token in self.chat.control_ids)
        return frozenset(stops - {None})


def by_tile(encode: Callable[[torch.Tensor], torch.Tensor], pixels: torch.Tensor) -> torch.Tensor:
    """A CPU gains nothing from taking tiles together, and its memory would grow with their number."""
    return torch.cat([encode(tiles) for tiles in pixels.split(len(pixels) if pixels.is_cuda else 1)])


def open_family(checkpoint: Checkpoint, thinking: Switch = "auto") -> Family:
    """Load everything but the weights."""
    try:
        family = pkgutil.resolve_name(FAMILIES[checkpoint.model_type])(checkpoint)
        family.chat.choose_thinking(family.trained.thinking if family.trained and thinking == "auto" else thinking)
        return family
    except InputError:
        raise
    except Exception as error:
        raise unloadable(checkpoint, first_line(error)) from error
