import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from hypothesis import given
from hypothesis import strategies as st

from components.h3.attention import Trained
from components.h3.decoding import tile_spans
from components.h3.geometry import Geometry, canvas_for, round_up_frames
from components.h3.layout import Given, Layout, Slot
from components.h3.tiles import box_order, count_video_tiles, trained_tiles

geometries = st.builds(
    lambda across, down, chunks: Geometry(32 * across, 32 * down, 17 * chunks + 5),
    st.integers(1, 9),
    st.integers(1, 9),
    st.integers(1, 4),
)
anchors = st.sampled_from([(), ("first",), ("last",), ("first", "last")])


@pytest.mark.parametrize(("seconds", "frames"), [(4, 107), (5, 124), (8, 192), (15, 362)])
def test_frames_round_up(seconds, frames):
    assert round_up_frames(24 * seconds) == round_up_frames(frames) == frames


@given(st.floats(0.25, 4))
def test_default_canvas_is_diffusers(aspect):
    assert canvas_for(aspect, 1344, 768)[::-1] == resolve_canvas_size(aspect, 1, 32, 768, 1344 * 768)


@given(geometries, st.lists(st.booleans(), min_size=1, max_size=20), anchors)
def test_layout_is_diffusers(geometry, is_vision, anchors):
    stills = tuple(Given({"first": 0, "last": geometry.frames - 1}[anchor]) for anchor in anchors)
    layout = Layout(geometry, np.array(is_vision), stills, np.arange(geometry.video_rows))
    positions, tags, *_, keyframe_rows, _ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        1 - torch.tensor(is_vision).long(),
        *geometry.video_shape[1:],
        geometry.audio_latents,
        (1, 2, 2),
        2,
        2,
        0,
        anchors,
    )
    np.testing.assert_allclose(layout.positions(), positions, atol=1e-9)
    slots = np.concatenate([[slot] * (stop - start) for start, stop, slot in layout.runs()])
    assert (np.where(slots == Slot.KEYFRAME, 0, slots) == tags.numpy()).all()
    assert np.flatnonzero(slots == Slot.KEYFRAME).tolist() == list(
        range(len(is_vision), len(is_vision) + keyframe_rows)
    )


@given(geometries)
def test_tile_order_is_undone(geometry):
    layout = Layout(geometry, np.zeros(1, bool), (), box_order(geometry))
    latents = np.random.default_rng(0).standard_normal(geometry.video_shape, dtype=np.float32)
    assert (layout.unpack_video(layout.pack_video(latents)) == latents).all()


@pytest.mark.parametrize(
    ("size", "tiles", "at_80", "at_90"),
    [((832, 480, 124), 280, 56, 28), ((1344, 768, 124), 660, 132, 66), ((1344, 768, 362), 1782, 357, 179)],
)
def test_kept_tiles_at_the_released_sizes(size, tiles, at_80, at_90):
    assert count_video_tiles(Geometry(*size)) == tiles
    assert (Trained(sparsity=0.8).kept_tiles(tiles), Trained(sparsity=0.9).kept_tiles(tiles)) == (at_80, at_90)


def test_two_keyframes_are_one_segment_of_the_prefix():
    geometry = Geometry(832, 480, 124)
    tiles = trained_tiles(
        Layout(geometry, np.zeros(100, bool), (Given(0), Given(geometry.frames - 1)), box_order(geometry))
    )
    assert tiles.sizes[: tiles.prefix].tolist() == [64, 36, *[64] * 12, 12, *[64] * 6, 30]
    sizes, counts = np.unique(tiles.sizes[tiles.prefix :], return_counts=True)
    assert dict(zip(sizes, counts, strict=True)) == {64: 162, 48: 54, 32: 27, 24: 9, 16: 18, 12: 6, 8: 3, 6: 1}


def test_vae_tiles_are_diffusers():
    with torch.device("meta"):
        vae = AutoencoderKLMiniMaxH3(decoder_num_layers=1)
    for latents in range(2, 258, 2):
        starts, lengths, _ = vae._split_tiles(16 * latents, 256, 64)
        assert [(16 * s.start, 16 * (s.stop - s.start)) for s in tile_spans(latents)] == list(
            zip(starts, lengths, strict=True)
        )
