"""The arm64 package, built on this machine, serves a kubelet under user-mode emulation."""

import compileall
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from tests.kit.daemon import Daemon
from tests.kit.host import HostTree, put
from tests.kit.kubelet import Kubelet, nodes
from tests.rigs.debian import arm64_python
from tests.rigs.guest import RDMA, build_package
from tests.rigs.programs import require

# In an ELF header, from byte 18.
AARCH64 = (183).to_bytes(2, "little")
# Workers are started through it too, as the kernel has not been told of the emulator.
PYTHON = """\
#!/bin/sh
unset PYTHONDONTWRITEBYTECODE
export PYTHONEXECUTABLE="$0" PYTHONHOME={root}/usr PYTHONPATH={private}
exec qemu-aarch64-static -L {root} {root}/usr/bin/python3 "$@"
"""


def unpack(folder):
    """Return the command that runs it."""
    package, private = build_package("arm64"), folder / "usr/lib/devwarden"
    assert subprocess.check_output(["dpkg-deb", "--field", package, "Architecture"]) == b"arm64\n"
    subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
    assert {path.read_bytes()[18:20] for path in private.rglob("*.so")} == {AARCH64}
    program, python = folder / "usr/bin/devwarden", folder / "python"
    program.write_text(program.read_text().replace("/usr/lib/devwarden", str(private)))
    compileall.compile_dir(private, quiet=2)  # As an install does, and far faster than emulated.
    python.write_text(PYTHON.format(root=arm64_python(), private=private))
    python.chmod(0o755)
    return python, program


def test_it_starts_grants_and_notices_a_fault():
    require("qemu-user-static")
    with tempfile.TemporaryDirectory(prefix="dw-") as path:
        folder = Path(path)
        host, kubelet = HostTree(folder / "host"), Kubelet(folder / "kubelet")
        node = host.add_hca("mlx5_0", "0000:10:00.0")
        host.add_cpus()
        put(folder / "pools.yaml", "pools: {exclusive: {cpus: 2-3}}")
        daemon = Daemon(folder, host.root, kubelet.folder, command=unpack(folder / "package"))
        kubelet.start()
        with closing(kubelet), closing(daemon):
            daemon.start(f'cpu.pool_files = "{folder}/pools.yaml"\n[[rdma]]', deadline=60)
            kubelet.expect(RDMA, ["mlx5_0"])
            kubelet.expect("cmss.cn/exclusive", [2, 3])
            assert node in nodes(kubelet.allocate(RDMA, "mlx5_0"))
            assert "aarch64" in Path(f"/proc/{daemon.worker_pid('rdma')}/exe").readlink().name
            host.set_state("mlx5_0", "DOWN")
            kubelet.expect(RDMA, [], ["mlx5_0"])
            assert "mlx5_0: port 1 DOWN" in daemon.cli("status").stdout
            assert daemon.stop() == 0 and not daemon.unexpected_crashes()
