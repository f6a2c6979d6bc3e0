"""The shared rules for a picture's size, against transformers' processors."""

from hypothesis import given
from hypothesis import strategies as st
from transformers import Lfm2VlImageProcessor

from mmproj.builders.sizing import closest_tiling, tilings, within_area
from mmproj.spec.geometry import View

SIDES = st.integers(1, 5000) | st.integers(1, 16).map(lambda count: count * 128)  # these make ties


@given(SIDES, SIDES, st.integers(1, 4), st.integers(0, 12))
def test_the_closest_tiling(height, width, least, more):
    columns, rows, *_ = Lfm2VlImageProcessor()._get_grid_layout(height, width, least, least + more, 512)
    assert closest_tiling(View(height, width), 512, set(tilings(least, least + more))) == (rows, columns)


@given(SIDES, SIDES)
def test_sides_within_an_area(height, width):
    wanted = Lfm2VlImageProcessor().smart_resize(height, width, 2, 64, 256, 16)[::-1]
    assert within_area((height, width), 32, 64 * 32**2, 256 * 32**2, fewest=1) == wanted
