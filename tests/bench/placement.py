"""The figures of joint placement."""

import gc
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.bench.nodes import WORST_CASE
from tests.kit import captures
from tests.kit.daemon import Daemon
from tests.kit.host import HostTree, put
from tests.kit.kubelet import Kubelet
from tests.kit.machines import CPU, GPU, HCA, Machine, switches_xml
from tests.kit.turnover import turnover
from tests.rigs.waiting import wait_for

CONTAINERS = 600


@contextmanager
def served(xml, joint=True, **how):
    with tempfile.TemporaryDirectory(prefix="dw-") as path:
        folder = Path(path)
        machine = Machine(folder, HostTree(folder / "host"), xml, **how)
        kubelet = Kubelet(folder / "kubelet")
        daemon = Daemon(folder, machine.host.root, kubelet.folder)
        rest = f'kubelet_root = "{kubelet.root}"\n[placement]\njoint = {str(joint).lower()}'
        put(daemon.config, machine.config + rest)
        kubelet.start()
        kubelet.serve_pod_resources()
        try:
            daemon.start(env=machine.driver.env)
            for resource, spots in machine.spots.items():
                kubelet.expect(resource, spots)
            yield machine, kubelet, daemon
            assert not daemon.unexpected_crashes(), daemon.log
        finally:
            daemon.close()
            kubelet.close()


def _tally(xml, joint, faulty):
    # Only in a cloud's file are the switches made up.
    with served(xml, joint, hidden='busid="ffff:' in xml) as (machine, kubelet, daemon):
        if faulty:
            machine.host.set_state("mlx5_0", "DOWN")
            daemon.cli("drain", machine.gpus[-1])
            for name in (GPU, HCA):
                wait_for(lambda n=name: len(kubelet.free(n)) < len(machine.spots[n]), "the fault")
        return turnover(kubelet, machine, CONTAINERS)


def aligned():
    files = {file.stem: file.read_text() for file in sorted(captures.FOLDER.glob("topology/*.xml"))}
    if not files:
        print(
            f"There are no topology files in {captures.FOLDER}, so only a made-up machine is run."
        )
    for name, xml in (files | {"2 GPUs and 2 HCAs a switch": switches_xml(2, 2, 2)}).items():
        for faulty in (False, True):
            on, off = (_tally(xml, joint, faulty) for joint in (True, False))
            state = ", an HCA down and a GPU drained" if faulty else ""
            counts = f"{on.aligned} of {on.could_be_aligned} aligned, {on.admitted} in all"
            both = f"{counts}; switched off, {100 - off.percent:.0f}% and {off.aligned} aligned"
            yield f"% not aligned that could be: {name}{state} ({both})", 100 - on.percent, 5


def preference():
    dice = random.Random(1)
    with served(switches_xml(4, 2, 2), cpus=512, vfs=64, bridged=True) as (_, kubelet, _):
        gc.freeze()  # A collection in this process is not the daemon's time.
        for number in range(200):
            size = dice.choice([1, 2, 4, 8, 15])
            wanted = [(GPU, size), (HCA, size * dice.choice([1, 4])), (CPU, size * 30 + 1)]
            kubelet.start_container(f"ml/pod{number}", dict(dice.sample(wanted, 3)))
            kubelet.end(f"ml/pod{number}")
    name = "GetPreferredAllocation with 16 GPUs, 1,024 VFs and 512 CPUs, worst of 600, ms"
    yield name, kubelet.slowest_advice * 1000, WORST_CASE
