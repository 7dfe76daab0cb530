"""Both ways of attending over gathered rows, against a float64 softmax. A CPU run reaches only one of them."""

import pytest
import torch

from components.backends.torch.attention.gathered import PIECE_ROWS, attend_fused, attend_in_pieces


@pytest.mark.parametrize("attend", [attend_fused, attend_in_pieces])
@pytest.mark.parametrize("width", [16, PIECE_ROWS, 2 * PIECE_ROWS + 48])
@pytest.mark.parametrize("sharpness", [1, 8, 60])
@pytest.mark.parametrize("shared", [0, 10])
def test_matches_a_softmax_over_the_listed_rows(attend, width, sharpness, shared):
    torch.manual_seed(width)
    q, keys, values = sharpness * torch.randn(3, 20, 32), torch.randn(2000, 32), torch.randn(2000, 32)
    rows, bias = torch.randint(2000, (3, width)), torch.rand(3, width)
    rows[:, :shared], bias[:, : max(shared - 1, 0)] = torch.arange(shared), 0
    lengths = [width, width - 7, 6]  # the last leaves whole pieces with nothing but padding
    for tile, length in enumerate(lengths):
        bias[tile, length:] = -torch.inf

    out = attend(q, keys, values, rows, bias)

    for tile, length in enumerate(lengths):
        read = rows[tile, :length]
        logits = q[tile].double() @ keys[read].double().T / 32**0.5 + bias[tile, :length]
        torch.testing.assert_close(out[tile].double(), logits.softmax(1) @ values[read].double(), atol=2e-4, rtol=0)


def test_logits_that_are_all_far_below_zero_do_not_vanish():
    values, rows = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)), torch.arange(3, 35)[None]
    out = attend_in_pieces(torch.full((1, 2, 8), -60.0), torch.ones(40, 8), values, rows, torch.zeros(1, 32))
    torch.testing.assert_close(out[0], values[3:35].mean(0).expand(2, -1))
