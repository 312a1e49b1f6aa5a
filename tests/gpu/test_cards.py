"""What devwarden says of this machine's NVIDIA cards, against what nvidia-smi says."""

import json
import re
import subprocess
from collections import Counter
from contextlib import suppress

from tests.kit.daemon import COMMAND, environment, samples
from tests.rigs.waiting import wait_for

# The cards are watched for this many seconds. The rules that compare a card with its neighbours
# need three of its slow readings, which come each second here.
WATCH = 4
# The temperature can change by this much between two readings.
DEGREES = 15


def is_whole(card):
    return card["mig.mode.current"] != "Enabled"


def verdicts(discovered):
    status = json.loads(discovered)
    fields = "name", "resource", "healthy", "reason", "warnings", "attributes"
    devices = {d["key"]: [d[field] for field in fields] for d in status["devices"]}
    return devices, status["skipped"]


def test_discovery_finds_each_card(daemon, cards):
    found = json.loads(daemon.cli("discover", "--json").stdout)
    devices = {device["key"]: device for device in found["devices"] if not device["parent"]}
    assert devices.keys() == {card["uuid"] for card in filter(is_whole, cards)}
    divided = {card["uuid"] for card in cards if not is_whole(card)}
    assert divided <= {each["key"] for each in found["skipped"]}
    for card in filter(is_whole, cards):
        device, (domain, _, slot) = devices[card["uuid"]], card["pci.bus_id"].partition(":")
        attributes = device["attributes"]
        assert device["name"] == f"gpu{card['index']}"
        assert attributes["model"] == card["name"]
        assert attributes["pci_address"] == f"{int(domain, 16):04x}:{slot.lower()}"
        assert abs(attributes.get("memory_mib", 0) - int(card["memory.total"] or 0)) <= 1


def test_each_card_is_healthy_at_rest(daemon, kubelet, cards):
    def failed():
        devices = daemon.status()["devices"]
        return {d["name"]: d["reason"] for d in devices if not d["healthy"]}

    with suppress(TimeoutError):
        wait_for(failed, "a card to fail", timeout=WATCH)
    assert daemon.status()["devices"] and failed() == {}
    assert daemon.problems("device") == daemon.problems("worker") == []
    if whole := [card["uuid"] for card in filter(is_whole, cards)]:
        kubelet.expect("nvidia.com/gpu", whole)


def test_the_labels_describe_the_cards(daemon, api, cards, cuda_version):
    labels = wait_for(lambda: dict(api.node["metadata"].get("labels", {})), "the labels")
    model, count = max(sorted(Counter(c["name"] for c in cards).items()), key=lambda pair: pair[1])
    card = next(card for card in cards if card["name"] == model)
    major, minor = card["compute_cap"].split(".")
    wanted = {
        "gpu.product": "-".join(re.sub(r"[^-\w. ]", "", model).split()),
        "gpu.count": str(count),
        "gpu.compute.major": major,
        "gpu.compute.minor": minor,
        "cuda.driver-version.full": card["driver_version"],
        "cuda.runtime-version.full": cuda_version,
    }
    assert {name: labels.get(f"nvidia.com/{name}") for name in wanted} == wanted
    assert labels["nvidia.com/gpu.family"] != "undefined"


def test_the_metrics_measure_the_cards(daemon, folder, query, cards):
    def measured(name, uuid):
        file = folder / "metrics.prom"
        found = samples(file.read_text()) if file.exists() else {}
        return [value for key, value in found.items() if key[0] == name and uuid in key]

    def close_to(name, uuid, wanted, tolerance):
        value = wait_for(lambda: measured(name, uuid), f"{name} of {uuid}")[0]
        return abs(value - wanted) <= tolerance

    for card, now in zip(cards, query("temperature.gpu"), strict=True):
        celsius, mib = now["temperature.gpu"], is_whole(card) and card["memory.total"]
        assert celsius or mib, "nvidia-smi shows nothing to compare with"
        if celsius:
            assert close_to("gpu_temperature_celsius", card["uuid"], int(celsius), DEGREES)
        if mib:
            assert close_to("gpu_memory_total_bytes", card["uuid"], int(mib) << 20, 1 << 20)


def test_a_report_is_replayed_without_the_driver(daemon, folder):
    archive, unpacked, no_driver = folder / "report.tar.gz", folder / "node", folder / "no-driver"
    assert daemon.cli("report", "--output", archive).returncode == 0
    unpacked.mkdir(), no_driver.mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", unpacked], check=True)
    (no_driver / "libnvidia-ml.so.1").write_text("The loader stops at this, which is no library.")
    env = environment({"TMPDIR": str(folder), "LD_LIBRARY_PATH": str(no_driver)})
    command = [COMMAND, "discover", "--json", "--host-root", unpacked]
    replayed = subprocess.run(command, capture_output=True, env=env).stdout
    original = verdicts((unpacked / "discover.json").read_text())
    assert original[0] and verdicts(replayed) == original
