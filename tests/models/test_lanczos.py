import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from oracle import noise_image
from PIL import Image

from tvc.models.lanczos import is_pillows_order, resize

sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


@given(sizes, sizes)
@example((800, 557), (2048, 1426))
@example((2048, 1426), (512, 512))
def test_every_pixel_is_pillows(before, after):
    image = noise_image(0, before)
    assume(is_pillows_order(planes := np.asarray(image).transpose(2, 0, 1), *after[::-1]))
    ours = resize(planes, *after[::-1]).transpose(1, 2, 0)
    assert np.array_equal(ours, np.asarray(image.resize(after, Image.Resampling.LANCZOS)))


@pytest.mark.parametrize("budget", [None, 36])
@pytest.mark.families("idefics3")
def test_a_large_image_gets_the_same_pixels_by_its_own_way(model, monkeypatch, budget):
    image, grid = noise_image(0, (333, 210)), model.family.native_grid((333, 210), budget)
    usual = model.family.preprocess(image, grid)
    monkeypatch.setattr("tvc.models.families.idefics3.LARGE_PIXELS", 0)
    assert np.array_equal(model.family.preprocess(image, grid), usual)
