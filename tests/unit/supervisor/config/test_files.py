"""Config, pool and compat files, as people save them."""

import codecs
import os
import re
from pathlib import Path

import pytest
import yaml

from devwarden.proto.files import yamltree
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.proto.settings import Compat, Settings
from devwarden.supervisor.config import load as config
from devwarden.workers.adapter import compat
from devwarden.workers.cpu import poolfile
from tests.kit.daemon import environment
from tests.kit.host import put

EXAMPLES = Path(__file__).parents[4] / "examples"
SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "d.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load({"config": str(tmp_path / "d.toml"), **flags})

    return load


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_encodings_and_line_endings(load, tmp_path, saved):
    assert load(saved("[[rdma]]\nslots = 2\n")).rdma[0].slots == 2
    (tmp_path / "p").write_bytes(saved("---\n---\npools:\n  shared:\n    cpus: 1-2\n---\n# end\n"))
    assert poolfile.parse("p", read_text(str(tmp_path / "p"))).pools[0].cpus == (1, 2)


def pasted(text):
    """Return the text as a web page gives it, with a no-break space for each space."""
    return text.replace(" ", "\xa0")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('" a b "', " a b "),
        ("'a b\\'", "a b\\"),
        ('"a\\" # b\\\\"', 'a" # b\\'),
        ('"""\na "b" \\""" c""""', 'a "b" """ c"'),
        ("'''a\n 'b' c'''''", "a\n 'b' c''"),
    ],
)
def test_toml_keeps_a_no_break_space_only_in_a_string(load, written, value):
    text = f"""[[hooks]] # It's "odd\n  command = [ "/bin/echo", {written} , '', "c d" ] """
    assert load(pasted(text)).hooks[0].command == ("/bin/echo", pasted(value), "", pasted("c d"))


def test_the_state_folder_is_found_in_a_pasted_config_that_is_refused(tmp_path):
    put(tmp_path / "d.toml", pasted('[[rdma\n  [paths]\n  state_dir = "/a b"'))
    assert config.salvage_paths({"config": str(tmp_path / "d.toml")}).state_dir == "/a\xa0b"


@pytest.mark.parametrize(
    "text",
    [
        "é😀: it's bare # it's\nlist:\n  - &x \"a \\\" b\"\n  - 'c '' d' \n  - *x\n \n",
        ' {"é\\ud83d\\ude00": "it\'s\\u0020bare",\n\t"list": [ "a \\" b", "c \' d", "a \\" b" ] }',
    ],
    ids=["YAML", "JSON"],
)
def test_yaml_and_json_keep_a_no_break_space_only_in_quotes(tmp_path, text):
    put(tmp_path / "p", pasted(text))
    values = [pasted(each) for each in ('a " b', "c ' d", 'a " b')]
    document = yamltree.parse("p", read_text(str(tmp_path / "p")))
    assert document.plain() == {"é😀": "it's bare", "list": values}


def test_a_manifest_is_parsed_as_the_kubelet_will_get_it():
    assert yamltree.parse("p", "a: b\xa0c", like_kubelet=True).plain() == {"a": "b\xa0c"}


def test_toml_spellings(load):
    tidy = '[[intel_gpu]]\nslots = 2\nplacement = "packed"\nallow_ids = ["0bd5", "4905", "56c0"]'
    loose = (
        '[intel_gpu]\nslots = "2"\nplacement = "Packed"\nallow_ids = [0xBD5, 4905, "0X56C0"] # 0x1'
    )
    assert load(loose) == load(tidy)


def test_hex_is_a_number_where_one_is_wanted_and_its_digits_where_text_is(load):
    settings = load("""
        [[intel_gpu]]
        slots = 0x10
        allow_ids = [0x1021, 4129, 0x56C0, 0xA]
        [node]
        name = '''
        0x1f'''
        labels = { rack = 0x0A, row = 10, 0X1 = "0Xa", a = "0X1F", b = 0x1_0 }
    """)
    assert settings.intel_gpu[0].slots == 16
    assert settings.intel_gpu[0].allow_ids == ("1021", "4129", "56c0", "000a")
    assert settings.node.name == "0x1f"
    assert settings.node.labels == {
        "rack": "0x0A",
        "row": "10",
        "0X1": "0Xa",
        "a": "0X1F",
        "b": "16",
    }


CAPITAL_PREFIXES = """\
# It's 0X1 in a comment.
node.labels = { 0X2 = "0X3 \\" 0X4", a-0X5 = '0X6', rack = 0X1F }
hooks.command = ['/bin/echo', '''
0X7'''', 0X8]
[[intel_gpu]]
allow_ids = [0x1021, # "
    0X56C0,0XA]
"""


@pytest.mark.parametrize(
    ("text", "line", "digits"),
    [
        ("[[rdma]]\nselect.vendors = [0X15B3]", 2, "15B3"),
        (CAPITAL_PREFIXES, 2, "1F"),
        (CAPITAL_PREFIXES.replace("0X1F", "1"), 4, "8"),
    ],
    ids=["a list", "after keys and strings", "after a long string"],
)
def test_a_bare_number_with_a_capital_x_is_told_how_to_be_written(load, text, line, digits):
    fix = f'0X{digits} is not valid TOML; write 0x{digits} with a small x, or "0X{digits}" in'
    with pytest.raises(config.ConfigError, match=rf"d\.toml:{line}: {fix}"):
        load(text)


def test_a_stored_config_with_such_numbers_means_what_it_meant():
    stored = config.ConfigFiles("/d.toml", {"/d.toml": CAPITAL_PREFIXES}, {})
    rebuilt = config.rebuild(stored, {"config": "/d.toml"})
    settings = rebuilt.settings
    assert settings.node.labels == {"0X2": '0X3 " 0X4', "a-0X5": "0X6", "rack": "0X1F"}
    assert settings.hooks[0].command == ("/bin/echo", "0X7'", "0X8")
    assert settings.intel_gpu[0].allow_ids == ("1021", "56c0", "000a")
    assert config.rebuild(rebuilt.files, {"config": "/d.toml"}) == rebuilt


def test_the_state_folder_is_found_beside_such_a_number(tmp_path):
    put(tmp_path / "d.toml", 'paths.state_dir = "/s"\nrdma.select.vendors = [0X15B3]')
    assert config.salvage_paths({"config": str(tmp_path / "d.toml")}).state_dir == "/s"


def test_a_flag_beats_a_variable_beats_the_file(load, monkeypatch, tmp_path):
    text = '[paths]\nplugin_dir = "file"\nrun_dir = "file"\nstate_dir = "file"'
    monkeypatch.setenv("DEVWARDEN_PLUGIN_DIR", "/variable")
    monkeypatch.setenv("DEVWARDEN_RUN_DIR", "/variable")
    paths = load(text, plugin_dir="/flag").paths
    assert (paths.plugin_dir, paths.run_dir) == ("/flag", "/variable")
    assert paths.state_dir == str(tmp_path / "file")


def test_drop_ins_add_tables_and_replace_keys(load, tmp_path):
    put(tmp_path / "conf.d/1.toml", '[health]\ndeadline = 9\n[[rdma]]\nresource = "a.io/b"')
    put(tmp_path / "conf.d/2.toml", "[node.labels]\nb = true")
    for leftover in ("1.toml~", "1.toml.dpkg-dist", ".#1.toml"):
        put(tmp_path / "conf.d" / leftover, "broken [")
    settings = load('[health]\ninterval = 2\ndeadline = 3\n[[rdma]]\n[node]\nlabels.a = "x"')
    assert (settings.health.interval, settings.health.deadline) == (2, 9)
    assert [table.resource for table in settings.rdma] == ["tencent.com/rdma", "a.io/b"]
    assert settings.node.labels == {"a": "x", "b": "true"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[helth]", "helth: unknown key; did you mean 'health'?"),
        ("[[rdma]]\nselect.name = 'x'", "rdma.select.name: unknown key; did you mean 'names'?"),
        ("[cpu]\npinning = 'nir'", "cpu.pinning: 'nir' is unknown; did you mean 'nri'?"),
        ("[health]\ninterval = 0", "health.interval: expected a number from 0.01"),
        ("[health]\ninterval = nan", "health.interval: expected a number"),
        ("[[rdma]]\nslots = true", "rdma.slots: expected a whole number"),
        ("[[rdma]]\nresource = 'rdma'", "write it as domain/name"),
        ("[[rdma]]\nresource = 'kubernetes.io/x'", "reserves"),
        ("[[rdma]]\n[[rdma]]", "two tables serve tencent.com/rdma"),
        ("[[rdma]]\nselect.vendors = ['mellanox']", "not a PCI ID"),
        ("[[rdma]]\nselect.link_layers = 'ib'", "not a link layer"),
        ("[[rdma]]\n[[rdma]]\nlink.counters.a.rise = 0", "rdma[2].link.counters.a.rise: expected"),
        ("[node]\nlabels = 3", "node.labels: expected one table"),
        ("[node]\nlabels.a = []", "node.labels.a: expected text"),
        ("[[cpu]]", "cpu: expected one table"),
        ("cpu = 'null'", "cpu: expected one table"),
        ("[metrics]\nlisten = 'localhost'", "not an address"),
        ("a = \n", "line 1"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "over the limit of 1 MiB"),
        (b"# \xff\xfa\n", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_toml_names_the_file_and_the_cause(load, text, words):
    with pytest.raises(config.ConfigError, match=rf"d\.toml.*{re.escape(words)}"):
        load(text)


@pytest.mark.parametrize(
    ("written", "cpus"),
    [
        ("010", (10,)),
        ("7", (7,)),
        ("1, 3 - 4", (1, 3, 4)),
        ("[1, 3-4]", (1, 3, 4)),
        ("1,010", (1, 10)),
    ],
)
def test_yaml_never_guesses_at_a_cpu_list(written, cpus):
    text = f"Pools:\n  exclusive:\n    CPUs: {written}\n    hyperthreadingpolicy: MULTITHREADED"
    (pool,) = poolfile.parse("p", text).pools
    assert (pool.cpus, pool.multi_threaded) == (cpus, True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("cpus: 1:30", "'1:30' is not a CPU"),
        ("cpus: 0-4000000000", "goes past CPU 8191"),
        ("cpus: 1, hyperThreadingPolicy: multi", "'multi' is unknown"),
        ("cpus: 1, hyperThreadPolicy: x", "did you mean 'hyperThreadingPolicy'"),
        ("cpus: 1, policy: multiThreaded", "did you mean 'hyperThreadingPolicy'"),
        ("cpu: 1", "did you mean 'cpus'"),
    ],
)
def test_a_bad_pool_is_never_taken_for_a_default(entry, words):
    good, bad = poolfile.parse(
        "p", f"pools:\n  default: {{cpus: 0, pooltype: x}}\n  exclusive: {{{entry}}}"
    ).pools
    assert not good.error and bad.error.startswith("p:3: ") and words in bad.error


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOMB, "aliases are expanded"),
        ("a: &a [*a]", "not defined above"),
        ("[" * 100, "nested more than 20 deep"),
        ("- " * 400_000, "nested more than 20 deep"),
        ("pools:\n  a: {cpus: 1}\n  a: {cpus: 2}", "p:3: a: is given twice, first on line 2"),
        ("pools: {}\n---\npools: {}", "p:3: a second document"),
        ("pools: {}\nnodeSelecter: {a: b}", "did you mean 'nodeSelector'"),
        ("pools:\n\ta: 1", "p:2: .*indent with spaces"),
        ("just words", "expected keys with values"),
        ("pools: \x01", "not valid YAML"),
        (pasted("pools:\n  a: {cpus: 1}\n b: 'c"), "p:3: is not valid YAML"),
        (pasted("- " * 300_000), "nested more than 20 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_yaml(text, words):
    with pytest.raises(BadFile, match=words):
        poolfile.parse("p", text)


def test_anchors_and_merges_work():
    text = "x: &m {hyperThreadingPolicy: multiThreaded}\npools: {exclusive: {<<: *m, cpus: 1}}"
    assert poolfile.parse("p", f"y: &m 1\n{text}").pools[0].multi_threaded
    assert poolfile.parse("p", text).pools[0].multi_threaded
    extended = text.replace("\npools", "\nz: &m {<<: *m, cpus: 2}\npools")
    assert poolfile.parse("p", extended).pools[0].multi_threaded


def test_keys_that_are_blank_or_not_ours_to_read_spoil_no_sriov_entry():
    text = """resourceList:
    - {resourceName: a, selectors: {pKeys: [none], needVhostNet: "on"}}
    - {resourceName: b, selectors: {isRdma: true, pKeys: ""}}"""
    reading = compat.read_sriov("c", text, Compat())
    assert [bool(rule.unserved) for rule in reading.rules] == [True, False]
    assert not reading.problems


@pytest.mark.parametrize("off", ["false", "False", "FALSE"])
def test_an_unsupported_selector_that_is_off_costs_its_pool_nothing(off):
    entry = f"resourceName: a, deviceType: accelerator, selectors: {{needVhostNet: {off}}}"
    reading = compat.read_sriov("c", f"resourceList: [{{{entry}}}]", Compat(sriov_pools="all"))
    assert ([rule.unserved for rule in reading.rules], reading.problems) == ([""], ())


def test_compat_json_and_yaml_agree():
    as_json = """{"configList": [{"resourceName": "a", "rdmaHcaMax": 63,
        "selectors": {"vendors": ["15b3"], "deviceIDs": ["1e10", "0101"]}}]}"""
    as_yaml = """configlist:
    - {resourceName: a, rdmaHcaMax: "63", selectors: {vendors: 0x15B3, deviceIDs: [1e10, 0101]}}"""
    one, other = (compat.read_shared("c", text, Compat()) for text in (as_yaml, as_json))
    assert (one.rules, one.problems) == (other.rules, other.problems)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_example_configs_load_also_with_every_line_uncommented(load, path):
    settings = load(re.sub(r"(?m)^#(?=[\[a-z])", "", path.read_text()))
    assert settings.rdma or settings.intel_gpu or settings.nvidia or settings.amd_gpu
    assert settings.health == Settings().health


def test_example_pods_ask_for_what_the_defaults_and_the_example_pools_serve():
    pools = poolfile.parse("p", (EXAMPLES / "cpusets-pools.yaml").read_text()).pools
    served = {"tencent.com/rdma", *(f"cmss.cn/{pool.name}" for pool in pools if not pool.error)}
    for name in ("pod-rdma.yaml", "pod-cpus.yaml"):
        (container,) = yaml.safe_load((EXAMPLES / name).read_text())["spec"]["containers"]
        assert set() < container["resources"]["limits"].keys() <= served
