from hypothesis import given
from hypothesis import strategies as st

from devwarden.workers.kube.wording import summary


@given(st.lists(st.tuples(st.text(min_size=1), st.text()), max_size=20), st.integers(1, 200))
def test_a_message_fits_an_event_and_is_one_line(devices, repeats):
    text = summary(
        (f"{name}{n}", reason * repeats) for name, reason in devices for n in range(repeats)
    )
    assert len(text.encode()) <= 1024 and text.isprintable()


def test_every_device_is_named_or_counted():
    vfs = [(f"mlx5_{n}", "its PF is down") for n in range(100, 0, -1)]
    others = [(f"x{n}", str(n) * 300) for n in range(3)]
    text = summary([*vfs, *others])
    assert (
        text.startswith("mlx5_1, mlx5_2, ")
        and "mlx5_56 and 44 more: its PF is down; x0: 00" in text
    )
    assert text.endswith("00; and 2 more devices")
