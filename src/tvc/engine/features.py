"""Image features, computed once for each picture and grid."""

from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch
from torch.nn.attention import sdpa_kernel

from tvc.core.context import View
from tvc.core.images import Picture
from tvc.models.family import Family, Grid, Vision
from tvc.models.packed import ATTENTION_BACKENDS

_RECENT_CELLS = 32_768
_LOADED_AHEAD = 2

Key = tuple[str, Grid]


class FeatureCache:
    """Features last as long as their picture does, and a bounded number of recent ones outlive it."""

    def __init__(self, family: Family, vision: Vision) -> None:
        self.encoded = 0
        self._family = family
        self._vision = vision
        self._held: WeakKeyDictionary[Picture, dict[Grid, torch.Tensor]] = WeakKeyDictionary()
        self._recent: OrderedDict[Key, torch.Tensor] = OrderedDict()
        self._recent_cells = 0
        self._loader = ThreadPoolExecutor(1, "tvc-images")
        self._loading: dict[Key, Future[torch.Tensor]] = {}

    def cells(self, view: View) -> torch.Tensor:
        """[cells, D], in the order of the view's placeholders."""
        return self._family.compress(view, self.whole(view))

    def whole(self, view: View, upcoming: Iterable[View] = ()) -> torch.Tensor:
        """Before any pooling or selection. While the encoder runs, the first new `upcoming` images are loaded."""
        grid, _ = self._family.plan(view)
        held = self._held.setdefault(view.picture, {})
        if grid not in held:
            held[grid] = self._features(view.picture, grid, upcoming)
        return held[grid]

    def _features(self, picture: Picture, grid: Grid, upcoming: Iterable[View]) -> torch.Tensor:
        key = (picture.digest, grid)
        if key not in self._recent:
            loading = self._loading.pop(key, None)
            pixels = loading.result() if loading else self._load(picture, grid)
            self._load_ahead(upcoming, key)
            with sdpa_kernel(ATTENTION_BACKENDS):
                encoded = self._family.encode(self._vision.encoder, pixels, grid)
            self._recent[key] = self._family.connect(self._vision.connector, encoded)
            self._recent_cells += grid.cells
            self.encoded += 1
        self._recent.move_to_end(key)
        features = self._recent[key]
        while self._recent_cells > _RECENT_CELLS:
            (_, oldest), _ = self._recent.popitem(last=False)
            self._recent_cells -= oldest.cells
        return features

    def _load(self, picture: Picture, grid: Grid) -> torch.Tensor:
        return self._family.preprocess(picture.pixels(), grid)

    def _load_ahead(self, upcoming: Iterable[View], current: Key) -> None:
        earlier, self._loading = self._loading, {}
        for view in upcoming:
            grid, _ = self._family.plan(view)
            key = (view.picture.digest, grid)
            known = key == current or key in self._recent or grid in self._held.get(view.picture, ())
            if not known and key not in self._loading:
                self._loading[key] = earlier.get(key) or self._loader.submit(self._load, view.picture, grid)
                if len(self._loading) == _LOADED_AHEAD:
                    return
