"""Folding rows must lose no device."""

import pytest

from devwarden.supervisor.cli.screen import fold_names


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ("cpu4 cpu5 cpu7 card01", "cpu4-5,7 card01"),
        ("roce roce1 roce2", "roce roce1-2"),
        ("roce1 roce2 roce", "roce1-2 roce"),
    ],
)
def test_every_name_is_kept(names, folded):
    assert fold_names(names.split()) == folded
