"""A kubelet's folder with pods' emptyDir volumes, laid out as tests/kubelet finds it."""

import shutil
from pathlib import Path

from devwarden.proto.files import yamltree
from devwarden.workers.static_pods import reading
from devwarden.workers.static_pods.empty_dirs import EmptyDirs
from devwarden.workers.static_pods.manifest import Manifest
from tests.kit.host import put

PLUGIN = "kubernetes.io~empty-dir"


def _manifest(text: str) -> Manifest:
    return reading.manifest(yamltree.parse("", text))


class KubeletFolder:
    def __init__(self, root: Path) -> None:
        self.root, self.empty_dirs = root, EmptyDirs(str(root))

    def volume(self, uid: str, name: str) -> Path:
        return self.root / "pods" / uid / "volumes" / PLUGIN / name

    def set_up(self, uid: str, *volumes: str) -> None:
        """Each volume gets a file that holds the pod's UID."""
        (self.root / "pods" / uid).mkdir(parents=True, exist_ok=True)
        for name in volumes:
            self.volume(uid, name).mkdir(parents=True)
            (self.volume(uid, name) / "file").write_text(uid)
            put(self.root / "pods" / uid / "plugins" / PLUGIN / name / "ready", "")

    def look(self, text: str, uid: str, store="") -> None:
        """Do what the publisher does when it sees this pod run well."""
        manifest = _manifest(text)
        self.empty_dirs.keep(manifest, uid, store)
        self.empty_dirs.give_up(lambda owner: owner.digest == manifest.digest)
        self.empty_dirs.delete_unused()

    def start(self, text: str, uid: str, *volumes: str) -> None:
        self.set_up(uid, *volumes)
        self.look(text, uid)

    def end(self, uid: str) -> None:
        shutil.rmtree(self.root / "pods" / uid)

    def store(self, text: str) -> str:
        return self.empty_dirs.find(_manifest(text))

    def kept(self, text: str) -> dict[str, str]:
        """By volume: the UID of the pod whose data the next run of this manifest would get."""
        paths = self.empty_dirs.volumes(store) if (store := self.store(text)) else {}
        return {name: Path(path, "file").read_text() for name, path in paths.items()}

    def to_delete(self) -> list[str]:
        """The UIDs of the pods whose data the kubelet has been given to delete."""
        return [file.read_text() for file in self.root.glob("pods/devwarden-*/data/*/file")]
