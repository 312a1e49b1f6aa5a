"""A refusal points at the file or the flag that is to be mended, and gives no bad advice."""

import pytest

from devwarden.supervisor.config.load import ConfigError, load
from tests.kit.host import put


@pytest.mark.parametrize(
    ("drop_in", "flags", "words"),
    [
        ("[cluster]", {}, "1.toml: [cluster] needs the API server"),
        ("[dra]", {}, "1.toml: [dra] needs the API server"),
        ("[repair.commands.nvidai]", {}, "1.toml: repair.commands: 'nvidai' is no kind"),
        ("[nvidia]\nrules.fabric.action = false", {}, "false is unknown; use one of fail, warn"),
        ("[node]\nname = 1.5", {}, "expected text in quotes, not 1.5"),
        ("[nvidia]\nslots = true", {}, "not true"),
        ("rdma.resource = 'a.io/b'", {"resource_name": "a.io/b"}, "--resource-name: two tables"),
    ],
)
def test_the_message(tmp_path, monkeypatch, drop_in, flags, words):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    put(tmp_path / "main.toml", "[[rdma]]")
    put(tmp_path / "conf.d/1.toml", drop_in)
    put(tmp_path / "conf.d/2.toml", "[repair]")
    with pytest.raises(ConfigError) as refusal:
        load({"config": str(tmp_path / "main.toml"), **flags})
    assert words in str(refusal.value)
