"""Image features, computed once for each picture and grid, a piece at a time."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from weakref import WeakKeyDictionary

import torch

from tvc.core.context import View
from tvc.core.images import Picture, room_for
from tvc.engine.feature_store import FeatureStore, Piece, into_pieces
from tvc.models.family import Family, Grid, Vision

_RECENT_BYTES = 256 * 2**20
_CELLS_TOGETHER = 4096
_PATIENCE_S = 0.2  # with an image that is slow to decode, before the others have a turn

Key = tuple[str, Grid]


class FeatureCache:
    """Features last as long as their picture does, and a bounded number of recent ones outlive it.

    They are kept on the host, so that no number of open problems can fill a GPU.
    """

    def __init__(self, family: Family, vision: Vision, on_gpu: bool, disk: FeatureStore | None) -> None:
        self.encoded, self.disk = 0, disk
        self._family, self._vision, self._on_gpu = family, vision, on_gpu
        self._held: WeakKeyDictionary[Picture, dict[Grid, torch.Tensor]] = WeakKeyDictionary()
        self._recent: OrderedDict[Key | str, torch.Tensor] = OrderedDict()  # of pictures, and of tiles
        self._recent_bytes = 0
        self._loaded_ahead = 32 if on_gpu else 2
        self._loader = ThreadPoolExecutor(8 if on_gpu else 1, "tvc-images")
        self._loading: dict[Key, Future[list[Piece]]] = {}

    def cells(self, view: View) -> torch.Tensor:
        """[cells, D], in the order of the view's placeholders."""
        for _ in self.encode(view):
            pass
        return self._family.compress(view, self._held[view.picture][self._family.plan(view)[0]])

    def has(self, view: View) -> bool:
        grid, _ = self._family.plan(view)
        held = self._held.setdefault(view.picture, {})
        if grid not in held and (recent := self._recall((view.picture.digest, grid))) is not None:
            held[grid] = recent
        return grid in held

    def encode(self, view: View, upcoming: Iterable[View] = ()) -> Iterator[None]:
        """Yields between tiles. Meanwhile the first new `upcoming` images are loaded."""
        if self.has(view):
            return
        grid, _ = self._family.plan(view)
        key, features = (view.picture.digest, grid), list[torch.Tensor]()
        loading = self._loading.pop(key, None) or self._loader.submit(self._load, view.picture, grid)
        self._load_ahead(upcoming, key)
        while not wait([loading], _PATIENCE_S).done:
            yield
        pieces = loading.result()
        if self._on_gpu:
            self._encode_ahead(key, pieces[0][1])
            if self.has(view):
                return
        for digest, pixels in pieces:
            if (known := self._recall(digest)) is None:  # blank paper is the same tile many times
                known = self._remember(digest, self._compute(digest, pixels, grid))
                if len(features) + 1 < len(pieces):
                    yield
            features.append(known)
        self._held.setdefault(view.picture, {})[grid] = self._remember(key, torch.cat(features))
        self.encoded += 1

    def _encode_ahead(self, key: Key, pixels: torch.Tensor) -> None:
        """Together with the next images that are loaded. Any that gives trouble is left to fail on its own."""
        batch, cells = {key: pixels}, key[1].cells
        for other, loading in self._loading.items():
            if loading.done() and not loading.exception() and cells + other[1].cells <= _CELLS_TOGETHER:
                batch[other], cells = loading.result()[0][1], cells + other[1].cells
        if len(batch) > 1:
            encoded = self._family.encode_together(
                self._vision.encoder, list(batch.values()), [grid for _, grid in batch]
            )
            for own, each in zip(batch, encoded, strict=True):
                if (features := self._family.connect(self._vision.connector, each)).isfinite().all():
                    self._remember(own, features.cpu())
                    self._loading.pop(own, None)

    def _compute(self, digest: str, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        encode = partial(self._family.encode, self._vision.encoder, pixels, grid)
        encoded = self.disk.get_or_encode(digest, encode) if self.disk else encode()
        features = self._family.connect(self._vision.connector, encoded)
        if not features.isfinite().all():  # in the cache, they would reach every request that shares a page
            raise FloatingPointError("its features are not finite")
        return features.cpu()

    def _recall(self, key: Key | str) -> torch.Tensor | None:
        if key in self._recent:
            self._recent.move_to_end(key)
        return self._recent.get(key)

    def _remember(self, key: Key | str, features: torch.Tensor) -> torch.Tensor:
        if key and key not in self._recent:
            self._recent[key], self._recent_bytes = features, self._recent_bytes + features.nbytes
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
        return features

    def _load(self, picture: Picture, grid: Grid) -> list[Piece]:
        with room_for(picture.size):
            pixels = self._family.preprocess(picture.pixels(), grid)
        # A GPU takes all tiles together, sooner than they could be told apart.
        return [("", pixels)] if self._on_gpu else into_pieces(pixels, grid)

    def _load_ahead(self, upcoming: Iterable[View], current: Key) -> None:
        earlier, self._loading = self._loading, {}
        for view in upcoming:
            grid, _ = self._family.plan(view)
            if (key := (view.picture.digest, grid)) != current and key not in self._loading and not self.has(view):
                self._loading[key] = earlier.get(key) or self._loader.submit(self._load, view.picture, grid)
                if len(self._loading) == self._loaded_ahead:
                    return
