"""The trainer's Muon against its definition by singular values."""

import pytest
import torch

from gradslab.trainer.loop.muon import COEFFICIENTS, Muon


def by_singular_values(matrix, rows):
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for first, third, fifth in rows:
        values = first * values + third * values**3 + fifth * values**5
    return left * values @ right


@pytest.mark.parametrize(
    ("settings", "rows", "scales"),
    [
        ({}, range(5), [8**0.5, 6**0.5]),
        ({"coefficient_type": "cans", "ns_steps": 6}, [*range(5), 4], [8**0.5, 6**0.5]),
        ({"coefficient_type": "deepseekv4", "ns_steps": 10}, [*range(9), 8], [8**0.5, 6**0.5]),
        (
            {"scale_mode": "unit_rms_norm", "nesterov": True, "ns_steps": 6},
            [*range(5), 0],
            [(8 / 6) ** 0.5, 3**-0.5],
        ),
        (
            {
                "scale_mode": "shape_scaling",
                "extra_scale_factor": 2,
                "coefficient_type": "polar_express",
                "ns_steps": 9,
            },
            [*range(8), 7],
            [2 * (8 / 6) ** 0.5, 2],
        ),
    ],
)
def test_queries_keys_and_values_are_orthogonalised_and_scaled_apart(settings, rows, scales):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(12, 6, dtype=torch.float64))
    optimizer = Muon([weight], lr=0.1, weight_decay=0.5, momentum=0.75, row_blocks=(8, 2, 2), **settings)
    table = [COEFFICIENTS[settings.get("coefficient_type", "quintic")][row] for row in rows]
    want, average = weight.detach().clone(), 0
    for _ in range(2):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        average = 0.75 * average + 0.25 * weight.grad
        direction = 0.75 * average + 0.25 * weight.grad if settings.get("nesterov") else average
        blocks = zip(direction.split([8, 2, 2]), [*scales, scales[1]], strict=True)
        want = 0.95 * want - 0.1 * torch.cat([scale * by_singular_values(b, table) for b, scale in blocks])
    torch.testing.assert_close(weight.detach(), want)
