"""Pool files chosen by the Node's labels, from a stand-in API server that can fail."""

import json

import pytest

from tests.kit.host import put
from tests.rigs.waiting import wait_for

POOL = "cmss.cn/exclusive"


@pytest.fixture
def config(folder, host, api):
    api.node["metadata"]["labels"] = {"rack": "b"}
    host.add_cpus(4)
    for cpu, rack in enumerate("ab", 1):
        text = f"nodeSelector: {{rack: {rack}}}\npools: {{exclusive: {{cpus: {cpu}}}}}"
        (folder / f"pools-{rack}.yaml").write_text(text)
    return f'[cpu]\npool_files = "{folder}/pools-*.yaml"\n{api.table}'


def test_labels_are_followed_and_remembered_across_a_reboot(daemon, api, config, host, kubelet):
    host.reboot("first")
    daemon.start(config)
    kubelet.expect(POOL, [2])
    api.node["metadata"]["labels"] = {"rack": "a"}
    kubelet.expect(POOL, [1])

    daemon.stop()
    host.reboot("second")
    api.failure = 503
    daemon.start()
    daemon.wait_log("cannot fetch the labels of node node1", "the last known ones are used")
    daemon.wait_status("resources", POOL, lambda row: row["registered"])
    kubelet.expect(POOL, [1])


def test_the_right_to_get_the_node_is_enough(daemon, api, config, kubelet):
    api.forbidden = "WATCH", "PATCH", "POST"
    daemon.start(config)
    kubelet.expect(POOL, [2])
    wait_for(lambda: api.requests.count("WATCH nodes") > 1, "a second refusal")
    api.node["metadata"]["labels"] = {"rack": "a"}
    kubelet.expect(POOL, [1])
    assert "API server" not in daemon.log and not api.writes()


def test_the_first_pools_are_those_of_the_labels(daemon, api, config, folder, kubelet):
    put(folder / "pools-z.yaml", "pools: {exclusive: {cpus: 3}}")
    daemon.configure(config)
    found = json.loads(daemon.cli("discover", "--json").stdout)["devices"]
    assert [device["name"] for device in found] == ["cpu2"]
    daemon.start()
    assert len(kubelet.expect(POOL, [2]).lists) == 1


def test_discover_says_that_the_server_is_silent(daemon, api, config, folder):
    put(folder / "pools-z.yaml", "pools: {exclusive: {cpus: 3}}")
    daemon.configure(config)
    api.answering.clear()
    result = daemon.cli("discover")
    assert result.returncode == 1 and "does not answer" in result.stdout


def test_labels_that_the_last_release_stored_are_used(daemon, api, config, kubelet):
    memo = {"boot_id": "", "value": {"node": "node1", "labels": {"rack": "a"}}}
    put(daemon.state_dir / "memos.json", json.dumps({"version": 1, "data": {"cpu/labels": memo}}))
    api.failure = 503
    daemon.start(config)
    kubelet.expect(POOL, [1])


def test_a_broken_kubeconfig_is_named_but_never_quoted(daemon, api, config, kubelet):
    good = api.kubeconfig.read_text()
    api.kubeconfig.write_text("users: [{user: {token: hunter2: }}")
    daemon.start(config)
    daemon.wait_log(f"{api.kubeconfig} is not a usable kubeconfig")
    assert "hunter2" not in daemon.log
    api.kubeconfig.write_text(good)
    kubelet.expect(POOL, [2])


def test_configured_labels_apply_though_none_were_ever_fetched(daemon, api, config, kubelet):
    api.failure = 503
    daemon.start(f'{config}\nlabels.rack = "a"')
    kubelet.expect(POOL, [1])
    daemon.reload(f'{config}\nlabels.rack = "b"')
    kubelet.expect(POOL, [2])


def test_deleting_this_nodes_file_removes_its_pools(daemon, config, folder, kubelet):
    daemon.start(config)
    plugin = kubelet.expect(POOL, [2])
    (folder / "pools-b.yaml").unlink()
    kubelet.wait(lambda: plugin.ended, "the pool to be withdrawn")
