"""Has the kubelet judge an edit before that replaces a pod which runs.

The kubelet has no dry run, so it is given two stand-ins, one after the other:

1. A copy of the edit under another name, with no devices and with a node selector that no node
   matches. If the kubelet lists the copy, rejected for that selector, it has found it valid.
2. A pod with the edit's images, and a command that no image has. The kubelet pulls each image with
   its own credentials and policy, and then fails to start it, so nothing of the edit runs.
"""

import os
from typing import NamedTuple

from devwarden.workers.static_pods.kubelet import KubeletPod
from devwarden.workers.static_pods.manifest import Json, Manifest, containers, is_extended
from devwarden.workers.static_pods.published import TRIAL, Published
from devwarden.workers.static_pods.world import World

NOT_TAKEN = "the kubelet does not take it; `journalctl -u kubelet` says why"
_NO_IMAGE = "ErrImageNeverPull", "ErrImagePull", "ImagePullBackOff", "InvalidImageName"
# A container that has its image can still wait for these reasons.
_HAS_IMAGE = "CreateContainerConfigError", "CreateContainerError", "RunContainerError"


class Objection(NamedTuple):
    """Says why an edit has not passed yet."""

    text: str
    # The operator has to act: it is not just a matter of time.
    is_problem: bool = False


class Trial:
    """Tries one edit. It goes on after an objection, whose cause may be put right."""

    def __init__(self, edit: Manifest, running: Manifest | None) -> None:
        self.edit = edit
        self._stand_ins = [_copy(edit), *_image_check(edit, running)]
        # The kubelet has the stand-in of this name now, and got it at this time.
        self._name, self._since = "", 0.0
        self._missing_image = ""

    def step(self, world: World) -> Objection | None:
        """Return None once the edit has passed."""
        while self._stand_ins:
            stand_in = self._stand_ins[0]
            if not self._name:
                # A name is used once: a pod that returns while it is removed skips admission.
                self._name = stand_in["metadata"]["name"] = f"devwarden-trial-{os.urandom(4).hex()}"
                self._since = world.now
                world.folder.write(self._name + TRIAL, stand_in)
            seen = (world.pods or {}).get(f"{stand_in['metadata']['namespace']}/{self._name}")
            if not seen:
                is_overdue = world.is_overdue(self._since)
                return Objection(NOT_TAKEN if is_overdue else "the kubelet checks it", is_overdue)
            is_copy, count = "nodeSelector" in stand_in["spec"], len(stand_in["spec"]["containers"])
            if objection := None if is_copy else self._judge_images(seen, count):
                return objection
            self.end(world.folder)
            del self._stand_ins[0]
        return None

    def end(self, folder: Published) -> None:
        if self._name:
            folder.write(self._name + TRIAL, None)
        self._name = ""

    def _judge_images(self, seen: KubeletPod, count: int) -> Objection | None:
        # A node that is full rejects the stand-in. The edit's own start then has to show.
        if seen.state in ("rejected", "failed"):
            return None
        if sum(word in _HAS_IMAGE for word, _ in seen.obstacles) + seen.ended == count:
            return None
        for word, details in seen.obstacles:
            # A back-off says less than the failure before it.
            if word in _NO_IMAGE and not (self._missing_image and word == "ImagePullBackOff"):
                self._missing_image = f"its image cannot be had: {word}: {details}"
        missing = self._missing_image
        return Objection(missing or "the kubelet pulls its images", is_problem=bool(missing))


def _copy(edit: Manifest) -> Json:
    pod = edit.to_json()
    pod["spec"].setdefault("nodeSelector", {})["devwarden.local/trial"] = "never"
    for container in containers(pod["spec"]):
        for key in ("limits", "requests"):
            amounts = container.get("resources", {}).get(key, {})
            for resource in list(filter(is_extended, amounts)):
                del amounts[resource]
    return pod


def _images(manifest: Manifest) -> set[tuple[str, str]]:
    """Return each image with its pull policy, whose default depends on the image's tag."""
    found = set()
    for container in containers(manifest.spec):
        name = (image := container["image"]).rpartition("/")[2]
        is_latest = ":" not in name or name.partition("@")[0].endswith(":latest")
        default = "Always" if is_latest else "IfNotPresent"
        found.add((image, container.get("imagePullPolicy") or default))
    return found


def _image_check(edit: Manifest, running: Manifest | None) -> list[Json]:
    """Return no stand-in if the pod that runs shows that the node has every image."""
    present = {image for image, _ in _images(running)} if running else set()
    doubtful = sorted((i, p) for i, p in _images(edit) if p == "Always" or i not in present)
    checks = [
        {
            "name": f"image-{n}",
            "image": image,
            "imagePullPolicy": policy,
            "command": ["/dev/null/x"],
        }
        for n, (image, policy) in enumerate(doubtful)
    ]
    spec = {"hostNetwork": True, "restartPolicy": "Never", "containers": checks}
    metadata = {"namespace": edit.pod.partition("/")[0]}
    return [{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}] * bool(checks)
