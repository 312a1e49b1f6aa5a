"""Getting registered, and staying so."""

import os
import resource
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import pytest

from devwarden.proto.stubs import deviceplugin_pb2 as api
from tests.kit.daemon import alive, descendants
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"


@pytest.fixture(autouse=True)
def one_hca(host):
    host.add_hca("mlx5_0", "0000:10:00.0")


def sockets(kubelet):
    return [name for name in os.listdir(kubelet.folder) if name.startswith("devwarden")]


def test_the_whole_api_answers(daemon, kubelet):
    daemon.start()
    plugin = kubelet.expect(RDMA, ["mlx5_0"])
    (request,) = kubelet.registrations
    assert (request.version, request.resource_name) == ("v1beta1", RDMA)
    assert (
        api.DevicePluginOptions.FromString(plugin.call("GetDevicePluginOptions")) == request.options
    )
    assert plugin.call("PreStartContainer") == b""
    assert kubelet.prefer(RDMA, 1) == ["mlx5_0"]
    two = api.AllocateRequest(containers=[api.DeviceIds(ids=["mlx5_0"])] * 2).SerializeToString()
    assert len(api.AllocateResponse.FromString(plugin.call("Allocate", two)).containers) == 2


def test_starts_before_the_plugin_folder_exists(daemon, kubelet):
    kubelet.stop()
    shutil.rmtree(kubelet.root)
    daemon.start()
    daemon.wait_log(RDMA, "no kubelet listens")
    kubelet.start()
    kubelet.expect(RDMA, ["mlx5_0"])


def test_a_stale_kubelet_socket_is_waited_out(daemon, kubelet):
    kubelet.stop()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{kubelet.folder}/kubelet.sock")
    daemon.start()
    daemon.wait_log(RDMA, "no kubelet listens")
    kubelet.start()
    kubelet.expect(RDMA, ["mlx5_0"])


@pytest.mark.parametrize("mishap", ["restart", "deleted socket", "lost stream", "deleted folder"])
def test_registers_again_under_a_fresh_name(daemon, kubelet, mishap):
    daemon.start()
    for _ in range(3):
        old = kubelet.expect(RDMA, ["mlx5_0"])
        if mishap == "deleted socket":
            os.unlink(old.path)
        elif mishap == "lost stream":
            old.channel.close()
        else:
            kubelet.stop()
            if mishap == "deleted folder":
                shutil.rmtree(kubelet.folder, ignore_errors=True)
            kubelet.start()
        kubelet.wait(lambda: old.ended, "the old stream to end")  # noqa: B023
        new = kubelet.expect(RDMA, ["mlx5_0"])
        assert sockets(kubelet) == [os.path.basename(new.path)] != [os.path.basename(old.path)]


def test_polls_where_inotify_is_exhausted(daemon, kubelet):
    exhaust = 'echo 0 > /proc/sys/user/max_inotify_instances && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "sh", "-c", exhaust, "-"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a user namespace")
    daemon.start(prefix=prefix)
    old = kubelet.expect(RDMA, ["mlx5_0"])
    fds = f"/proc/{daemon.process.pid}/fd"
    assert "inotify" not in subprocess.run(["ls", "-l", fds], capture_output=True, text=True).stdout
    os.unlink(old.path)
    kubelet.wait(lambda: old.ended, "the old stream to end")
    kubelet.expect(RDMA, ["mlx5_0"])


def test_a_refusal_is_shown_and_retried(daemon, kubelet):
    accept = kubelet.register
    kubelet.stop()
    refusing = [True]

    def register(request, context):
        if refusing:
            context.abort(grpc.StatusCode.UNKNOWN, "not today")
        return accept(request, context)

    kubelet.register = register
    kubelet.start()
    daemon.start()
    daemon.wait_status("resources", RDMA, lambda row: "not today" in row["reason"])
    refusing.clear()
    kubelet.expect(RDMA, ["mlx5_0"])
    assert daemon.log.count("not today") == 1


def test_a_registration_with_no_stream_is_repeated(daemon, kubelet):
    kubelet.watch = lambda plugin: delattr(kubelet, "watch")
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0"])
    assert len(kubelet.registrations) == 2


def test_every_stream_gets_a_full_list_and_then_only_changes(daemon, kubelet, host):
    daemon.start()
    plugin = kubelet.expect(RDMA, ["mlx5_0"])
    second = plugin.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"")
    assert api.ListAndWatchResponse.FromString(next(second)) == plugin.lists[0][1]
    second.cancel()
    host.set_state("mlx5_0", "DOWN")
    kubelet.expect(RDMA, [], ["mlx5_0"])
    host.set_state("mlx5_0", "INIT")
    daemon.wait_log("mlx5_0", "INIT: no subnet manager?")
    host.set_state("mlx5_0", "ACTIVE")
    kubelet.expect(RDMA, ["mlx5_0"])
    assert (len(plugin.lists), len(kubelet.registrations)) == (3, 1)


def test_the_longest_names_get_sockets_of_their_own(daemon, kubelet, host):
    host.add_hca("mlx5_1", "0000:11:00.0")
    names = [f"{letter}{'.example' * 30}/{'n' * 63}" for letter in "ab"]
    tables = (
        f'[[rdma]]\nresource = "{r}"\nselect.names = "mlx5_{n}"\n' for n, r in enumerate(names)
    )
    daemon.start("".join(tables))
    for number, name in enumerate(names):
        kubelet.expect(name, [f"mlx5_{number}"])


def test_a_stop_does_not_leave_our_helpers_to_end_in_their_own_time(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0"])
    family = descendants(daemon.process.pid)
    with ExitStack() as stack:
        # As a worker that is stuck in a driver does, hold the pipes whose end they wait for.
        for pid in family:
            for fd in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(fd).startswith("pipe:"):
                        stack.callback(os.close, os.open(fd, os.O_WRONLY | os.O_NONBLOCK))
        assert daemon.stop() == 0
        wait_for(lambda: not any(map(alive, family)), "every process to end", timeout=20)


def test_sigterm_removes_the_sockets_despite_a_frozen_worker(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0"])
    family = descendants(daemon.process.pid)
    os.kill(daemon.worker_pid("rdma/0000:10:00"), signal.SIGSTOP)
    assert daemon.stop() == 0
    assert sockets(kubelet) == []
    assert not (daemon.run_dir / "control.sock").exists()
    wait_for(lambda: not any(map(alive, family)), "the workers to end")


def test_sigkill_leaves_no_orphans_and_the_next_daemon_cleans_up(daemon, kubelet):
    daemon.start()
    old = kubelet.expect(RDMA, ["mlx5_0"])
    family = descendants(daemon.process.pid)
    os.kill(daemon.worker_pid("rdma/0000:10:00"), signal.SIGSTOP)
    daemon.stop(signal.SIGKILL)
    wait_for(lambda: old.ended and not any(map(alive, family)), "the workers to end")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{kubelet.folder}/other-plugin.sock")
    daemon.start()
    new = kubelet.expect(RDMA, ["mlx5_0"])
    left = {"kubelet.sock", "other-plugin.sock", os.path.basename(new.path)}
    assert set(os.listdir(kubelet.folder)) == left


def test_a_second_daemon_is_refused(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0"])
    second = daemon.cli("run")
    assert second.returncode == 2
    assert f"already running on {daemon.run_dir}, as PID {daemon.process.pid}" in second.stderr
    assert daemon.status()["resources"][0]["registered"]


def test_a_kubelet_that_returns_while_no_descriptor_is_free_is_not_lost(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0"])
    kubelet.stop()
    wait_for(lambda: not any("devwarden" in n for n in os.listdir(kubelet.folder)), "no socket")
    pid, limits = daemon.process.pid, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    kubelet.start()
    daemon.wait_log("cannot make a socket")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    kubelet.expect(RDMA, ["mlx5_0"])
