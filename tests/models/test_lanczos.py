import numpy as np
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
