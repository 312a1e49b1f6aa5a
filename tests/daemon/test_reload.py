"""`devwarden reload`, the last good config, and the kinds of problem."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.kit.daemon import COMMAND, environment
from tests.kit.host import put
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

TABLE = '[[rdma]]\nresource = "a.io/{}"\n'
BAD = "[[rdma]]\nslotz = 2\n"


@pytest.fixture(autouse=True)
def an_hca(host):
    host.add_hca("mlx5_0", "0000:10:00.0")


def test_reload_returns_once_the_config_is_in_force_or_says_why_not(daemon, kubelet):
    daemon.configure()
    result = daemon.cli("reload")
    assert result.returncode == 2 and "no daemon listens" in result.stderr
    daemon.start(TABLE.format("old"))
    kubelet.plugin("a.io/old")
    daemon.configure(BAD)
    result = daemon.cli("reload")
    assert result.returncode == 2 and f"{daemon.config}: rdma.slotz: unknown key" in result.stderr
    daemon.configure(TABLE.format("new"))
    assert daemon.cli("reload").returncode == 0
    status = daemon.status()
    assert [r["name"] for r in status["resources"]] == ["a.io/new"] and not status["problems"]


def test_a_script_can_tell_a_refused_config_from_a_dead_link(daemon, kubelet, host, folder):
    def kinds():
        details = json.loads(daemon.cli("status", "--json").stdout)["problem_details"]
        return {(problem["kind"], problem["subject"]) for problem in details}

    host.add_cpus()
    put(folder / "p.yaml", "pools: {default: {cpus: 0}}")
    daemon.start(f'{TABLE.format("a")}[cpu]\npool_files = "{folder}/p.yaml"')
    daemon.cli("wait")
    assert kinds() == set()
    host.set_state("mlx5_0", "DOWN")
    daemon.wait_problem("device", "mlx5_0 of a.io/a is Unhealthy: port 1 DOWN")
    assert kinds() == {("device", "mlx5_0")} and daemon.status()["problems"] == []
    put(folder / "p.yaml", "pools: [")
    daemon.reload(BAD)
    kubelet.stop()
    wanted = {("device", "mlx5_0"), ("config", ""), ("pool_file", ""), ("kubelet", "a.io/a")}
    wait_for(lambda: kinds() == wanted, "a problem of each kind")


@pytest.mark.parametrize("harm", ["edit", "drop-in", "removal"])
def test_a_start_on_a_refused_config_takes_the_last_good_one(daemon, kubelet, host, folder, harm):
    drop_in, metrics = daemon.config.with_name("conf.d") / "a.toml", folder / "m.prom"
    put(drop_in, 'metrics = {textfile = "../../m.prom", textfile_interval = 0.1}')
    daemon.start(TABLE.format("first"))
    kubelet.plugin("a.io/first")
    daemon.configure(TABLE.format("good"))
    assert daemon.cli("reload").returncode == 0
    daemon.stop()
    if harm == "removal":
        daemon.config.unlink()
    else:
        put(daemon.config if harm == "edit" else drop_in, BAD)
    for boot in ("second", "third"):
        host.reboot(boot)
        shutil.rmtree(daemon.run_dir)
        daemon.start()
        kubelet.expect("a.io/good", ["mlx5_0"])
        assert " error " in daemon.wait_log("started on the last good config", ".toml: ")
        shown = daemon.cli("status")
        assert shown.returncode == 1 and "last good config" in shown.stdout
        if boot == "second":
            daemon.stop()
    wait_for(lambda: "devwarden_config_refused 1" in metrics.read_text(), "the metric")
    assert daemon.cli("check").returncode == daemon.cli("reload").returncode == 2

    drop_in.unlink()
    daemon.configure(TABLE.format("mended"))
    assert daemon.cli("reload").returncode == 0 and not daemon.status()["problems"]


def test_the_last_good_config_of_another_file_is_not_taken(daemon, kubelet, folder):
    daemon.start(TABLE.format("good"))
    kubelet.plugin("a.io/good")
    daemon.stop()
    put(folder / "other.toml", BAD)
    result = daemon.cli("run", "--config", str(folder / "other.toml"))
    assert result.returncode == 2 and "slotz" in result.stderr


def test_folders_that_only_the_refused_file_names_are_found(daemon, kubelet, host, folder):
    paths = f'[paths]\nstate_dir = "../s"\nrun_dir = "../r"\nplugin_dir = "{kubelet.folder}"\n'
    daemon.flags, daemon.run_dir = [*daemon.flags[:2], *daemon.flags[-2:]], folder / "r"
    daemon.start(TABLE.format("good") + paths)
    first = kubelet.plugin("a.io/good")
    put(daemon.config, f"[[rdma\n{paths}")
    command = [COMMAND, "reload", *daemon.flags[:2]]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert result.returncode == 2 and "reload refused" in result.stderr
    daemon.stop()
    kubelet.wait(lambda: first.ended, "the stream to end")
    daemon.start()
    kubelet.expect("a.io/good", ["mlx5_0"])


def test_the_units_reload_reaches_a_daemon_with_another_run_folder(daemon, kubelet, folder):
    (folder / "systemd").mkdir()
    daemon.start(TABLE.format("a"), env={"RUNTIME_DIRECTORY": str(folder / "systemd")})
    kubelet.plugin("a.io/a")
    assert daemon.cli("reload", "--run-dir", str(folder / "systemd")).returncode == 0


def test_version_1_of_the_stored_config_opens(daemon, kubelet):
    sample = Path(__file__).with_name("state-v2") / "config.json"
    text = sample.read_text().replace("/etc/devwarden", str(daemon.config.parent))
    put(daemon.state_dir / sample.name, text)
    daemon.start(BAD)
    kubelet.expect("a.io/stored", ["mlx5_0::0", "mlx5_0::1"])


def test_an_upgrade_keeps_serving_a_config_with_a_bare_0X_number(daemon, kubelet, host):
    """Earlier releases took such a file, and stored it as it was written."""
    host.add_hca("other", "0000:11:00.0", vendor="8086")
    daemon.configure(TABLE.format("stored") + "select.vendors = [0X15B3]")
    path = str(daemon.config)
    files = {"main": path, "toml": {path: daemon.config.read_text()}, "named_by_flags": {}}
    put(daemon.state_dir / "config.json", json.dumps({"version": 1, "data": files}))
    for _ in range(2):
        daemon.start()
        plugin = kubelet.expect("a.io/stored", ["mlx5_0"])
        assert "write 0x15B3" in daemon.wait_problem("config", "started on the last good config")
        daemon.stop()
        kubelet.wait(lambda: plugin.ended, "the stream to end")  # noqa: B023


@pytest.mark.parametrize("slip", ['host_root = "typo"', 'plugin_dri = "a"', 'run_dir = "../f/r"'])
def test_a_slip_in_paths_does_not_keep_the_daemon_down(daemon, kubelet, host, folder, slip):
    paths = {"host_root": host.root, "run_dir": daemon.run_dir, "state_dir": daemon.state_dir}
    lines = [f'{key} = "{path}"' for key, path in paths.items()]
    daemon.flags = [*daemon.flags[:2], "--plugin-dir", kubelet.folder]
    daemon.start("\n".join([TABLE.format("good"), "[paths]", *lines]))
    kubelet.plugin("a.io/good")
    daemon.stop()
    put(folder / "f", "a file")
    kept = (line for line in lines if line.split()[0] != slip.split()[0])
    daemon.start("\n".join(["[paths]", slip, *kept]))
    daemon.wait_problem("config", "started on the last good config")
    daemon.wait_status("resources", "a.io/good", lambda row: row["registered"])


def test_a_slow_disk_is_named_while_the_last_good_config_is_awaited(daemon, kubelet):
    daemon.start(TABLE.format("good"))
    kubelet.plugin("a.io/good")
    daemon.stop()
    shutil.rmtree(daemon.run_dir)
    with hung(daemon.state_dir / "config.json"):
        daemon.start(BAD)
        daemon.wait_log("waiting up to 15 s", "config.json")
    daemon.wait_problem("config", "started on the last good config")
