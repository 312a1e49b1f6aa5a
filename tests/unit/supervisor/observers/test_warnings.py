"""A warning that comes and goes, or keeps changing, makes few events."""

from devwarden.supervisor.observers.warnings import MAX_OPEN, OpenWarnings

QUIET = 600


def run(warnings, steps):
    """Each step is a second, and has the warnings of one device."""
    return [
        (now, kind, text)
        for now, texts in enumerate(steps)
        for kind, _, text in warnings.update({"gpu": texts}, now, QUIET)
    ]


def test_a_warning_clears_only_once_it_has_stayed_away():
    steps = [["hot"], []] * 1000 + [[]] * QUIET + [["hot"]]
    told = [(0, "warning", "hot"), (2599, "warning_cleared", "hot"), (2600, "warning", "hot")]
    assert run(OpenWarnings({}), steps) == told


def test_a_lasting_warning_hides_no_other_and_is_not_told_again_after_a_restart():
    warnings = OpenWarnings({"gpu": ["ECC is off"]})
    assert run(warnings, [["ECC is off"], ["ECC is off", "hot"]]) == [(1, "warning", "hot")]
    assert warnings.told() == {"gpu": ("ECC is off", "hot")}


def test_a_text_that_keeps_changing_is_bounded():
    assert len(run(OpenWarnings({}), ([f"{n} errors"] for n in range(QUIET)))) == MAX_OPEN
