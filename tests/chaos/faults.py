"""The faults. Each is a generator: it does harm, yields while the harm lasts, and undoes it.

Each draws only from its own dice, so a seed gives the same faults whatever the daemon does.
"""

import os
import resource
import signal
from contextlib import ExitStack, suppress

import grpc

from tests.chaos import checks
from tests.chaos.world import HCAS, MOVING, POOLS, SHARED, STEADY
from tests.kit.daemon import descendants, write_as_worker
from tests.kit.host import block, put
from tests.kit.troubles import crowded, fill, hung, paused


def _worker(world, dice, name=""):
    """Found without the daemon's help, since it may be out of descriptors."""
    titles = {}
    for pid in descendants(world.daemon.process.pid):
        with suppress(OSError), open(f"/proc/{pid}/cmdline") as file:
            titles[pid] = file.read().rstrip("\0 ")
    pids = sorted((pid for pid in titles if titles[pid].endswith(name)), key=titles.get)
    # The forkserver is killed too, but not frozen: nothing that a driver does can freeze it.
    return [(pid, titles[pid]) for pid in pids[int(dice.random() * len(pids)) :][:1]]


def kill_worker(world, dice, name=""):
    for pid, _ in _worker(world, dice, name):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    yield


def freeze_worker(world, dice, name=""):
    for pid, title in _worker(world, dice, name):
        with suppress(ProcessLookupError):
            if "forkserver" not in title:
                os.kill(pid, signal.SIGSTOP)
    yield


def write_garbage(world, dice):
    garbage = dice.choice([b"", b"\0\0\0\x08", b"\0\0\0\x40"]) + dice.randbytes(8)
    for pid, title in _worker(world, dice):
        with suppress(OSError):
            if "forkserver" not in title:
                write_as_worker(world.daemon.process.pid, pid, garbage)
    yield


def block_read(world, dice):
    name = dice.choice(HCAS)
    if name in world.active:
        block(world.host.port(name) / "state")
    yield
    if name in world.active:
        world.set_port(name, world.active[name])


def flap_port(world, dice):
    name = dice.choice(HCAS)
    for up in (False, dice.random() < 0.8):
        if name in world.active:
            world.set_port(name, up)
        if not up:
            yield


def hotplug(world, dice):
    name = dice.choice(HCAS)
    if name in world.active:
        world.unplug(name)
    yield
    if dice.random() < 0.8:
        world.plug(name)


def edit_pools(world, dice):
    pools = {name: [] for name in (*POOLS, "shared")}
    for cpu in range(2, 8):
        pools[dice.choice(list(pools))].append(cpu)
    if dice.random() < 0.5:  # A pool that is slow to give its CPUs up.
        next(freeze_worker(world, dice, dice.choice(POOLS)))
    world.write_pools(pools)
    yield


def break_pools(world, dice):
    put(world.pool_file, dice.choice(["pools: [", "", "pools: {exclusive_a: {cpus: 1-99}}"]))
    yield
    world.write_pools(world.pools)


def reload(world, dice):
    put(world.daemon.config, "[broken")
    world.daemon.process.send_signal(signal.SIGHUP)
    yield
    world.write_config(dice.choice(world.moves_between))
    world.daemon.process.send_signal(signal.SIGHUP)


def start_pods(world, dice):
    """A pod for each resource that has anything free. Older ones end to make room."""
    world.end_pods([pod for pod in sorted(world.has) if dice.random() < 0.4])
    for name in (STEADY, *MOVING, SHARED, *(f"cmss.cn/{pool}" for pool in POOLS)):
        checks.start_pod(world, name, dice.random(), dice.choice(["main", "main", "init"]))
    yield


def silence_pod_resources(world, dice):
    world.kubelet.pod_resources_silent = True
    yield
    world.kubelet.pod_resources_silent = False


def restart_kubelet(world, dice):
    """The kubelet comes back broken at one step of registration, and then comes back well."""
    kubelet, unread = world.kubelet, []

    def hang(_request, context):
        with kubelet.changed:
            while context.is_active():
                kubelet.changed.wait(0.05)
        return b""

    def open_and_never_read(plugin):
        with suppress(ValueError):
            unread.append(plugin.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""))

    steps = {
        "is away": None,
        "refuses": ("register", lambda _, context: context.abort(grpc.StatusCode.UNKNOWN, "no")),
        "hangs in Register": ("register", hang),
        "does not dial back": ("register", lambda *_: b""),
        "opens no stream": ("watch", lambda plugin: None),
        "drops the stream": ("watch", lambda plugin: plugin.channel.close()),
        "stops reading": ("watch", open_and_never_read),
    }
    step = steps[dice.choice(list(steps))]
    kubelet.stop()
    kubelet.manager.knows_its_pods = False
    if step:
        setattr(kubelet, *step)
        kubelet.start()
    yield
    kubelet.stop()
    for name in ("register", "watch"):
        vars(kubelet).pop(name, None)
    kubelet.start()
    kubelet.manager.knows_its_pods = True


def delete_socket(world, dice):
    names = sorted(name for name in os.listdir(world.kubelet.folder) if name != "kubelet.sock")
    for name in names[int(dice.random() * len(names)) :][:1]:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(world.kubelet.folder, name))
    yield


def fill_disk(world, dice):
    world.inside(f"cat /dev/zero > {world.daemon.state_dir}/filler; true")
    yield
    world.inside(f"cat /dev/null > {world.daemon.state_dir}/filler; true")


def read_only_disk(world, dice):
    # It is refused while a file is open for writing, which makes this fault miss, and no more.
    world.inside(f"mount -o remount,bind,ro {world.daemon.state_dir}; true")
    yield
    world.inside(
        f"mount -o remount,bind,rw {world.daemon.state_dir}; : > {world.daemon.state_dir}/filler"
    )


def exhaust_inotify(world, dice):
    world.inside("echo 0 > /proc/sys/user/max_inotify_instances")
    next(kill_worker(world, dice))
    yield
    world.inside("echo 128 > /proc/sys/user/max_inotify_instances")


def exhaust_descriptors(world, dice):
    pid, (_, hard) = world.daemon.process.pid, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (dice.randint(20, 70), hard))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (min(hard, 1024), hard))


def step_clock(world, dice):
    put(world.folder / "clock", dice.uniform(-1e7, 1e7))
    yield


def hang_disk(world, dice):
    with ExitStack() as stack:
        for file in world.state_files():
            with suppress(OSError):  # It is being written, or the disk is full or read-only.
                stack.enter_context(hung(file.with_name(f".{file.name}.tmp")))
        yield


def remove_state(world, dice):
    for file in world.state_files():
        with suppress(OSError):
            file.unlink()
    yield


def stall_log(world, dice):
    world.journal.flowing.clear()
    try:
        fill(world.journal.path)
        yield
    finally:
        world.journal.flowing.set()


def pause_supervisor(world, dice):
    with world.holding_up():
        world.daemon.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            # Running again while its workers are still stopped, it would rightly find them hung.
            if not world.service_paused:
                world.daemon.process.send_signal(signal.SIGCONT)


def pause_service(world, dice):
    pid = world.daemon.process.pid
    with world.holding_up(), paused(pid, *descendants(pid)):
        world.service_paused = True
        try:
            yield
        finally:
            world.service_paused = False


def crowd_cpu(world, dice):
    with world.holding_up(), crowded(world.daemon.process.pid, loops=16):
        yield


NEED_ISOLATION = (fill_disk, read_only_disk, exhaust_inotify)
# No RPC can be quick meanwhile.
HOLDING_UP = (pause_supervisor, pause_service, crowd_cpu)
_AROUND_IT = (stall_log, hang_disk, remove_state, fill_disk, read_only_disk, step_clock)
# The kubelet must see nothing of these.
OWN_TROUBLES = (*_AROUND_IT, *HOLDING_UP)
WHILE_IT_RUNS = (
    *(kill_worker, freeze_worker, write_garbage, block_read, flap_port, hotplug, edit_pools),
    *(break_pools, reload, restart_kubelet, delete_socket, exhaust_descriptors, exhaust_inotify),
    *(start_pods, silence_pod_resources, *_AROUND_IT),
)
