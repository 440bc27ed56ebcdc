"""The masks come from stock generators, and drop what they should."""

import pytest
import torch

from trainmark.kernels.dropout import Draw, Dropout, philox

CPU = torch.device("cpu")
ONES = 0xFFFFFFFF


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    # The known answers of Random123, the generator's own library, for philox4x32 with 10 rounds.
    [
        ((0, 0), (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES, ONES), (ONES,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0xA4093822, 0x299F31D0),
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_the_fused_kernels_masks_come_from_philox(key, counter, expected):
    """`test_values.py` shows that the kernels draw these very masks."""
    seed = torch.tensor(key[0]) | torch.tensor(key[1]) << 32
    assert tuple(word.item() for word in philox(seed, torch.tensor(counter).unbind())) == expected


def fused_mask(probability):
    return Draw.of(probability, CPU).mask(2048, 2048)


def mask_on_a_cpu(probability):
    return Dropout(probability)(torch.ones(2048, 2048)) != 0


@pytest.mark.parametrize("draw", [fused_mask, mask_on_a_cpu])
def test_a_mask_is_as_random_as_independent_draws(draw):
    torch.manual_seed(0)
    first, second = (((~draw(0.1)).float() - 0.1) / 0.3 for _ in range(2))
    assert abs(first.mean()) < 4 / 2048
    assert abs((first * second).mean()) < 4 / 2048
    # Rows that shared a pattern would correlate, and that would widen this spread.
    for noise in (first, first.T):
        correlations = (noise @ noise.T / 2048**0.5)[~torch.eye(2048, dtype=torch.bool)]
        assert correlations.std().item() == pytest.approx(1, abs=0.02)
        assert (noise.sum(dim=1) / 2048**0.5).std().item() == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_on_a_cpu_scales_what_it_keeps_and_follows_torchs_seed(dtype):
    values, dropout, outputs = torch.ones(7, 33, dtype=dtype, requires_grad=True), Dropout(0.5), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(dropout(values))
    assert outputs[0].dtype == dtype
    assert outputs[0].unique().tolist() == [0, 2]
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    assert torch.equal(torch.autograd.grad(outputs[0].sum(), values)[0], outputs[0])
    assert torch.equal(dropout.eval()(values), values)
