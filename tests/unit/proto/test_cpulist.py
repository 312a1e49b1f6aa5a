import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto import cpulist

cpu_sets = st.frozensets(st.integers(0, 40) | st.integers(0, cpulist.MAX_CPU))


@given(cpu_sets)
def test_what_is_rendered_parses_back_with_or_without_spaces(cpus):
    text = cpulist.render(cpus)
    assert cpulist.parse(text) == cpus
    assert cpulist.parse(text.replace(",", " , ").replace("-", " - ") + "\n") == cpus


@given(cpu_sets)
def test_runs_are_as_few_as_can_be(cpus):
    runs = sum(cpu - 1 not in cpus for cpu in cpus)
    assert len([part for part in cpulist.render(cpus).split(",") if part]) == runs


@given(st.text("0123456789-, x.٣", max_size=12))
def test_any_text_is_a_list_or_a_value_error(text):
    try:
        cpus = cpulist.parse(text)
    except ValueError as error:
        assert str(error)
    else:
        assert not set(text) & set("x.٣") and all(0 <= cpu <= cpulist.MAX_CPU for cpu in cpus)


@pytest.mark.parametrize("text", ["0-4000000000", "5-3", "1 2", "-1", "1-", "1.5", "0x10", "1:30"])
def test_refusals_quote_the_text(text):
    with pytest.raises(ValueError, match=text):
        cpulist.parse(text)
