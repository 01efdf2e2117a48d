"""Twelve complaints about full sharding, on three ranks against one plain process."""

from functools import partial

import pytest

from tests.complaints.systems import Gradslab
from tests.complaints.verdicts import COMPLAINTS, RIGHT, verdicts

SYSTEMS = [("optim_grads_params", "ring"), ("optim_grads", "shm")]
"""benchmarks/complaints.py runs the other pairs too."""


@pytest.fixture(scope="module")
def found(request):
    """One job for all the chosen tests, since importing the models takes longer than running them."""
    chosen = [item.callspec.id for item in request.session.items if item.module is request.module]
    cases = [(name, system) for name in chosen for system in SYSTEMS]
    return dict(zip(cases, verdicts([(name, partial(Gradslab, *each)) for name, each in cases]), strict=True))


@pytest.mark.parametrize("complaint", COMPLAINTS)
def test_complaint(complaint, found):
    for system in SYSTEMS:
        assert found[complaint, system] == RIGHT, f"{system}: {found[complaint, system]}"
