"""Cases that only `make test-all` runs."""

import pytest


def exhaustive(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)
