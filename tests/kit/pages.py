"""Reads the examples in the project's own pages, so that tests can run them."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def blocks(page, language):
    """Return the page's code blocks in this language."""
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / page).read_text(), re.S | re.M)
