"""What an edit, a restart or a reboot may cost a static pod, under a real kubelet."""

import json

import pytest
import yaml

from tests.rigs.node import CTR, IMAGE, container, pod
from tests.rigs.standalone import COUNT_STARTS, RDMA, SLEEP, Standalone
from tests.rigs.static_pods import with_empty_dir

# This stands in front of runc, and holds up one step in the start of the container that says "new".
SLOW_RUNC = """\
#!/bin/sh
for id; do :; done
case " $* " in *" {step} "*)
    grep -qs "echo new" /run/containerd/*.task/k8s.io/$id/config.json && touch /run/held
    while [ -e /run/held ] && [ ! -e /run/go ]; do sleep 0.05; done
esac
exec $0.real "$@"
"""


def app(script: str = COUNT_STARTS, **changes) -> dict:
    manifest = with_empty_dir(pod("app", script, {RDMA: 1}))
    manifest["spec"]["containers"][0] |= changes
    return manifest


def test_an_edit_runs_as_its_file_means_it(node: Standalone):
    def deploy(text: str, word: str) -> None:
        node.write_text("app.yaml", text.replace("WORD", word))
        assert (result := node.deploy("app")).returncode == 0, result.stderr
        assert word in node.jail.logs("app")

    manifest = pod("app", f"echo WORD; {SLEEP}")
    manifest["metadata"] |= {"uid": "0e8d-from-kubectl", "resourceVersion": "7"}
    manifest["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "abc"}
    node.start()
    deploy(yaml.safe_dump(manifest), "first")
    deploy(f"---\n# A comment.\n---\n{yaml.safe_dump(manifest)}", "blank")
    manifest["spec"]["terminationGracePeriodSeconds"] = 2.0
    deploy(json.dumps(manifest), "fraction")
    main = json.dumps(manifest["spec"].pop("containers")[0])
    merged = f"  containers:\n  - &main {main}\n  - name: second\n    <<: *main\n"
    deploy(yaml.safe_dump(manifest) + merged, "merged")
    assert "merged" in node.jail.logs("app", "second")
    assert node.status()["exit"] == 0 and not node.events()


def test_a_missing_image_stops_no_pod(node: Standalone):
    node.write(app())
    node.start()
    assert node.deploy("app").returncode == 0
    running = node.jail.container_id("app")
    # The jail has no registry, so a pull fails.
    node.write(app(imagePullPolicy="Always"))
    node.wait_problem(r"app\.yaml: its image cannot be had: (ErrImagePull|ImagePullBackOff)")
    node.write(app(f"echo new; {SLEEP}", image="localhost/lab:2"))
    node.wait_problem("ErrImageNeverPull.*localhost/lab:2")
    assert node.jail.run("devwarden wait --timeout 0 app").returncode == 1
    assert node.jail.container_id("app") == running

    node.jail.sh(f"{CTR} images tag {IMAGE} localhost/lab:2")
    node.jail.wait_for_log("app", "new")
    assert node.deploy("--pods").returncode == 0 and node.files() == ["default_app.json"]


def test_an_edit_that_does_not_start_is_taken_back_with_the_pods_data(node: Standalone):
    node.write(app())
    # The kubelet can put a pod off for 15 s if the last one of its name has only just ended.
    node.start_daemon(more="start_timeout = 30")
    node.start_kubelet()
    assert node.deploy("app").returncode == 0
    devices = node.devices("app")
    no_folder = app()
    no_folder["spec"]["volumes"] = [
        {"name": "data", "hostPath": {"path": "/no/such", "type": "Directory"}}
    ]
    sidecar = app()
    crashing = container("side", "sleep 1; exit 6") | {"restartPolicy": "Always"}
    sidecar["spec"]["initContainers"] = [crashing]
    edits = {
        "exited with 3": app("exit 3", name="renamed"),
        "unable to start container process": app(command=["/no/such"], resources={}),
        "res: memory": app(resources={"limits": {RDMA: 2, "memory": "900Ti"}}),
        "container side exited with 6": sidecar,
        "no container was seen running for 30 s": no_folder,
    }
    for starts, (why, edit) in enumerate(edits.items(), 2):
        node.write_text("app.yaml", yaml.safe_dump(edit))
        result = node.deploy("app.yaml")
        assert result.returncode == 2 and why in result.stderr.splitlines()[-1]
        node.wait_problem(f"app.yaml: it did not start: .*{why}")
        assert node.starts("app", edit=why) == starts and node.devices("app") == devices
        assert why in node.wait_event("pod_rolled_back", "app")["reason"]

    # It is not tried again after a reboot, but it is on request.
    node.cut_power()
    node.start()
    assert node.starts("app", edit="it did not start") == 7
    node.jail.sh("devwarden restart --retry-edit app")
    node.wait("app", "waiting", edit="it has yet to start")
    node.write(app())
    assert node.deploy("app").returncode == 0 and node.starts("app") == 8


def kill_kubelet_in_edit(node: Standalone, step: str, **changes) -> None:
    """Run a pod, edit it, and kill the kubelet while runc is at this step of the edit's start."""
    jail = node.jail
    node.write(app(**changes))
    node.start()
    assert node.deploy("app").returncode == 0
    runc = jail.sh("command -v runc")
    jail.sh(f"mv {runc} {runc}.real; cat >{runc}; chmod +x {runc}", SLOW_RUNC.format(step=step))
    node.write(app("echo new; exec httpd -f", **changes))
    jail.wait_for(lambda: jail.succeeds("test -e /run/held"), f"runc to {step} the edit")
    before = len(jail.containerd.log)
    jail.kubelet.stop("KILL")
    jail.sh("touch /run/go")
    jail.wait_for(lambda: "StartContainer" in jail.containerd.log[before:], "that start to end")


@pytest.mark.parametrize("step", ["create", "start"])
def test_an_edit_whose_start_the_kubelet_dies_in_comes_into_force_once(node: Standalone, step):
    # The pod has no device, so its admission does not race with the registration. See below.
    kill_kubelet_in_edit(node, step, resources={})
    node.start_kubelet()
    assert (result := node.deploy("app")).returncode == 0, result.stderr
    assert len(node.jail.sh("busybox pidof httpd").split()) == 1 and not node.events()


def test_an_edit_that_a_starting_kubelet_rejects_is_tried_again_with_its_adapter(node: Standalone):
    """A kubelet may admit its pods before it has a list, and then rejects those that do not run."""
    kill_kubelet_in_edit(node, "create")
    devices = node.devices("app")
    node.daemon.signal("STOP")
    node.start_kubelet()
    node.jail.wait_for(lambda: "UnexpectedAdmissionError" in node.jail.kubelet.log, "the rejection")
    node.daemon.signal("CONT")
    assert (result := node.deploy("app")).returncode == 0, result.stderr
    assert len(node.jail.sh("busybox pidof httpd").split()) == 1 and node.devices("app") == devices
    assert [event["event"] for event in node.events()] == ["pod_rejected"]


def test_a_revert_that_has_to_wait_still_gets_its_data_and_its_adapter(node: Standalone):
    node.write(app())
    node.start_daemon(min_uptime=10)
    node.start_kubelet()
    assert node.deploy("app").returncode == 0
    devices = node.devices("app")
    node.jail.sh(f"devwarden drain {devices['main'][0]}")
    node.write(app(f"echo second; {SLEEP}", resources={}))
    node.jail.wait_for_log("app", "second")
    node.write(app())
    # That is longer than the second manifest needs to count as good.
    assert node.jail.run("devwarden wait --timeout 15 app").returncode == 1
    node.wait_problem("its own adapter")
    node.jail.sh("devwarden undrain --all")
    assert node.deploy("app").returncode == 0
    assert node.starts("app") == 2 and node.devices("app") == devices


def test_nothing_starts_beside_a_pod_that_is_still_ending(node: Standalone):
    def stubborn(name: str, number: int) -> str:
        """It holds a port until its grace period is over, and says if another pod still has it."""
        script = f"nc 127.0.0.1 80 </dev/null 2>&- && echo beside; echo up {number}; exec httpd -f"
        return yaml.safe_dump(pod(name, script, {RDMA: 1}, terminationGracePeriodSeconds=20))

    node.set_links("DOWN", 1, 2, 3)
    node.write_text("a.yaml", stubborn("first", 1))
    node.start_daemon(more="start_timeout = 16")
    node.start_kubelet()
    assert node.deploy("first").returncode == 0
    node.write_text("a.yaml", stubborn("first", 2))
    node.wait("first", "waiting", "for its last run to end", edit="it has yet to start")
    node.write_text("a.yaml", stubborn("renamed", 3))
    assert node.deploy("renamed").returncode == 0
    assert node.jail.logs("renamed") == "up 3\n" and not node.events()
    node.write_text("b.yaml", stubborn("next", 4))
    node.jail.sh(f"rm {node.source}/a.yaml")
    assert node.deploy("next").returncode == 0 and node.jail.logs("next") == "up 4\n"


def test_a_job_runs_once_until_it_is_edited_or_restarted(node: Standalone):
    def job(name: str, script: str, count: int = 1) -> dict:
        manifest = pod(name, f"echo {name} >>/data/runs; {script}", {RDMA: count})
        manifest["spec"]["restartPolicy"] = "Never"
        manifest = with_empty_dir(manifest)
        manifest["spec"]["volumes"] = [{"name": "data", "hostPath": {"path": "/run"}}]
        return manifest

    def runs() -> list[str]:
        return sorted(node.jail.run("cat /run/runs").stdout.split())

    for manifest in job("good", "true"), job("bad", "exit 4"), job("long", SLEEP):
        node.write(manifest)
    node.start()
    assert node.deploy("good").returncode == 0
    assert "exited with 4" in node.deploy("bad").stderr
    node.wait("long", "running")
    # This one ends while nobody is watching.
    node.write(job("unseen", "until [ -e /data/go ]; do sleep 1; done"))
    node.jail.wait_for(lambda: "default_unseen.json" in node.files(), "its publication")
    node.daemon.stop()
    node.jail.sh("touch /run/go")
    node.jail.wait_for(lambda: node.jail.pod_status("unseen").get("phase") == "Succeeded", "it")

    node.cut_power()
    node.run_unit()
    node.write(pod("witness", SLEEP, {RDMA: 4}))
    node.start()
    assert node.deploy("witness").returncode == 0
    states = {each["name"]: each["state"] for each in node.status()["static_pods"]}
    assert [states[f"default/{n}"] for n in ("good", "bad", "long")] == [
        "finished",
        *["failed"] * 2,
    ]
    assert runs() == ["bad", "good", "long", "unseen"] and node.files() == ["default_witness.json"]

    node.jail.sh(f"rm {node.source}/witness.yaml")
    node.write(job("bad", "true"))
    assert node.deploy("bad").returncode == 0
    node.jail.sh("devwarden restart good")
    assert node.deploy("good").returncode == 0
    assert runs() == ["bad", "bad", "good", "good", "long", "unseen"]


def test_a_script_can_wait_for_readiness_and_restart_and_a_hook_hears_of_crashes(node: Standalone):
    probe = {"exec": {"command": ["test", "-e", "/data/ready"]}, "periodSeconds": 1}
    script = "echo start >>/data/starts; [ -e /data/crash ] && exit 5; exec sleep 1d"
    node.write(app(script, readinessProbe=probe))
    node.start()
    assert node.starts("app") == 1
    node.jail.wait_for(lambda: node.status()["static_pods"][0]["settled"], "the pod to settle")
    assert "default/app is not ready" in node.jail.run("devwarden wait --timeout 0 app").stderr
    node.jail.in_pod("app", "touch /data/ready")
    assert node.deploy("default/app").returncode == 0
    assert node.jail.sh("devwarden status | grep app.yaml").split()[2:] == ["running", "yes", "0"]

    running, devices = node.jail.container_id("app"), node.devices("app")
    node.jail.sh("devwarden restart app; devwarden wait --timeout 80 app")
    assert node.jail.container_id("app") != running
    assert node.starts("app") == 2 and node.devices("app") == devices
    node.write_text("new.yaml", yaml.safe_dump(pod("new")) + "[")
    assert node.jail.run("devwarden wait new").returncode == 2
    node.jail.sh(f"rm {node.source}/new.yaml")
    assert "other is no static pod" in node.jail.run("devwarden restart other").stderr

    node.jail.in_pod("app", "touch /data/crash")
    node.jail.sh(f"{CTR} tasks kill -s KILL {node.jail.container_id('app')}")
    assert "exited with 5" in node.wait_event("pod_crashing", "app")["reason"]
    (status,) = node.status()["static_pods"]
    assert status["restarts"] and not status["settled"] and len(node.events()) == 1
