"""The kubelet's bookkeeping of devices, with its blind spots. tests/kubelet checks the real one."""

import base64
import json
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Entry:
    pod: str
    uid: str
    container: str
    resource: str
    ids: tuple[str, ...]
    # The encoded grant.
    grant: bytes


class DeviceManager:
    def __init__(self):
        # What the kubelet has in memory. It keeps an ended pod's until it has reason to look.
        self.entries = []
        # The UIDs of the pods that run, by name.
        self.running = {}
        # A restarted kubelet knows none of its pods until it has reached the API server.
        self.knows_its_pods = True
        self._serial = count()

    def forget_ended(self):
        if self.knows_its_pods:
            self.entries = [each for each in self.entries if each.uid in self.running.values()]

    def free(self, resource, healthy):
        self.forget_ended()
        taken = {i for each in self.entries if each.resource == resource for i in each.ids}
        return sorted(set(healthy) - taken)

    def add(self, pod, container, resource, ids, grant):
        # A static pod's UID is a hash of its manifest, and so is the same each time.
        uid = f"uid-{pod if 'static' in pod else next(self._serial)}"
        uid = self.running.setdefault(pod, uid)
        self.entries.append(Entry(pod, uid, container, resource, tuple(map(str, ids)), grant))

    def held(self):
        return [each for each in self.entries if each.uid in self.running.values()]

    def pod_resources(self):
        """IDs by pod and resource. Init containers are left out."""
        self.forget_ended()
        pods = {pod: {} for pod in self.running} if self.knows_its_pods else {}
        for each in self.entries if self.knows_its_pods else ():
            if each.container != "init":
                pods[each.pod].setdefault(each.resource, []).extend(each.ids)
        return pods

    def checkpoint(self):
        rows = [
            {
                "PodUID": each.uid,
                "ContainerName": each.container,
                "ResourceName": each.resource,
                "DeviceIDs": {"-1": each.ids},
                "AllocResp": base64.b64encode(each.grant).decode(),
            }
            for each in self.entries
        ]
        return json.dumps({"Data": {"PodDeviceEntries": rows or None}, "Checksum": 0})
