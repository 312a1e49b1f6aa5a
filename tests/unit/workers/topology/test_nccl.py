import pytest

from devwarden.proto.devices import Place
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.workers.topology.nccl import parse

FILE = """<?xml version="1.0" encoding="UTF-16"?>
<!-- a comment -->
<system version="1">
  <cpu numaid=" 1 ">
    <pci busid="FFFF:FF:01.0">
      <pci busid="0000:08:00.0"><pci busid="00000000:0C:00.0"><gpu><nvlink/></gpu></pci></pci>
      <pci busid="0000:07:00.0"><nic><net name="mlx5_0"/></nic></pci>
    </pci>
  </cpu>
  <cpu numaid="-1"><pci busid="10000:01:00.0"/></cpu>
</system>
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("before", ["", "\n  "])
def test_nested_switches_in_any_spelling(tmp_path, encoding, before):
    (tmp_path / "t").write_bytes((before + FILE).replace("\n", "\r\n").encode(encoding))
    places = parse("t", read_text(str(tmp_path / "t")))
    assert places["0000:0c:00.0"] == Place(1, "", ("ffff:ff:01.0", "0000:08:00.0"))
    assert places["0000:07:00.0"] == Place(1, "", ("ffff:ff:01.0",))
    assert places["10000:01:00.0"] == Place()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "t:1: is not valid XML"),
        ("<topology/>", "t:1: starts with <topology>"),
        ("<system/>", "places no device"),
        ('<system>\n<pci busid="0000:01:00.0"/></system>', "t:2: this <pci> is in no <cpu>"),
        (FILE.replace(" 1 ", "one"), "t:4: numaid: expected a NUMA node's number, not 'one'"),
        (
            "\n" + FILE.replace("07:00", "08:00"),
            "t:8: 0000:08:00.0 is given twice, first on line 7",
        ),
        ('<!DOCTYPE s [<!ENTITY a "b">]><system/>', "has a DOCTYPE"),
        ("<system>" + "<a>" * 100_000, "nested more than 20 deep"),
        ("<system>" + "<a/>" * 100_000, "over 20000 elements"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_line_and_the_cause(text, words):
    with pytest.raises(BadFile, match=words):
        parse("t", text)
