"""A made-up spec of NVIDIA's Container Toolkit, which the real containerd 2 applies under runc."""

import json

from tests.kit.host import HostTree
from tests.kit.nvml import NvidiaDriver
from tests.kit.toolkit import LIBRARY, nodes_of, spec
from tests.rigs.jail import Jail
from tests.rigs.node import pod

GPU, OTHER = "nvidia.com/gpu", "nvidia.com/other"
REPORT = f'echo /dev/nvidia* "$NVIDIA_VISIBLE_DEVICES" $(cat {LIBRARY}) end; exec sleep 1d'


def test_a_container_with_two_resources_waits_for_the_spec_and_gets_both_cards():
    with Jail(nri=True) as jail:
        host = HostTree(jail.dir / "host")
        driver = NvidiaDriver(jail.dir / "nvml", host.root)
        cards = [driver.add() for _ in range(3)]
        jail.lend_nodes(host.nodes)
        (host.root / "run").symlink_to("/run")
        (host.root / "usr/bin").mkdir(parents=True)
        (host.root / "usr/bin/nvidia-ctk").touch()
        config = f"""
            [nvidia]
            exclude.uuids = "{cards[1].uuid}"
            cards = [{{ select.uuids = "{cards[2].uuid}", resource = "{OTHER}" }}]
            [cdi]
            cri_socket = "/run/containerd/containerd.sock"
            [node]
            kubelet_root = "/var/lib/kubelet"
        """
        daemon = jail.devwarden(config, "--host-root", host.root, env=driver.env)
        jail.wait_healthy(GPU, [cards[0].uuid])
        jail.wait_healthy(OTHER, [cards[2].uuid])

        def verdict():
            env = " ".join(f"{name}={value}" for name, value in driver.env.items())
            flags = f"--config {jail.dir}/etc/devwarden.toml --host-root {host.root}"
            found = json.loads(jail.run(f"{env} devwarden check --json {flags}").stdout)["findings"]
            return next(f["level"] for f in found if f["subject"] == "Container Toolkit")

        jail.publish(pod("job", REPORT, {GPU: 1, OTHER: 1}))
        jail.wait_for(lambda: "unresolvable CDI" in jail.containerd.log, "containerd to refuse it")
        assert verdict() == "error"
        jail.write(LIBRARY, "library")
        jail.write("/run/cdi/nvidia.yaml", spec(nodes_of(*cards)))
        seen = jail.wait_for_log("job", "end").strip()
        assert seen == "/dev/nvidia0 /dev/nvidia2 /dev/nvidiactl void library end"
        assert verdict() == "ok"

        jail.wait_running("job")
        running = jail.container_id("job")
        jail.sh("rm /run/cdi/nvidia.yaml")
        lost = "cannot start anew"
        jail.wait_for(lambda: lost in jail.run("devwarden status --json").stdout, lost)
        assert jail.container_id("job") == running and "Traceback" not in daemon.log

        # The driver has numbered the cards in another order since this spec was made.
        stale = nodes_of(*cards) | {cards[0].uuid: "/dev/nvidia1", cards[1].uuid: "/dev/nvidia0"}
        jail.write("/run/cdi/nvidia.yaml", spec(stale))
        jail.wait_for(lambda: jail.succeeds("ls /run/cdi/*nvidia-guard.json"), "the guard's spec")
        refusals = jail.containerd.log.count("unresolvable CDI")
        jail.sh(f"kill -KILL {jail.container_pid('job')}")
        jail.wait_for(
            lambda: jail.containerd.log.count("unresolvable CDI") > refusals, "a refused restart"
        )
        assert jail.pod_status("job")["containerStatuses"][0]["restartCount"] == 0

        jail.write("/run/cdi/nvidia.yaml", spec(nodes_of(*cards)))
        jail.wait_for(lambda: jail.in_pod("job", "true").returncode == 0, "the container's restart")
        nodes = jail.in_pod("job", "echo /dev/nvidia*").stdout.strip()
        assert nodes == "/dev/nvidia0 /dev/nvidia2 /dev/nvidiactl"
