"""The stand-in kubelet, with what tests need besides: waiting, advice and PodResources."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from devwarden.proto.files import checkpoint
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.proto.stubs import podresources_pb2
from devwarden.supervisor.cli.fake_kubelet import FakeKubelet, Plugin
from devwarden.workers.host.sockets import first_listening
from tests.kit.device_manager import DeviceManager
from tests.kit.host import put
from tests.rigs.waiting import wait_for

LIMIT = 30


class WatchedPlugin(Plugin):
    ended = False

    def health(self):
        return {d.id: d.health for d in self.lists[-1][1].devices} if self.lists else {}


class Kubelet(FakeKubelet):
    def __init__(self, root):
        super().__init__(str(root / "plugins"))
        self.root = root
        self.registrations = []
        self.changed = threading.Condition()
        # {"namespace/name": {resource: [ids]}}, as PodResources will tell it.
        self.pods = {}
        # Pods that come through `admit` are kept as the real kubelet keeps them.
        self.manager, self.books = DeviceManager(), threading.RLock()
        self.pod_resources_calls, self.pod_resources_silent = 0, False
        # Seconds, in `start_container`.
        self.slowest_advice = 0.0
        self._keeps_checkpoint = False
        self._server = self._pod_server = None

    def start(self):
        """A kubelet that starts deletes every socket in its folder."""
        for socket in (self.root / "plugins").glob("*.sock"):
            socket.unlink(missing_ok=True)
        super().start()

    def stop(self):
        if self._server:
            super().stop()
        with self.changed:
            plugins, self.plugins, self._server = self.plugins, {}, None
        for plugin in plugins.values():
            plugin.channel.close()

    def register(self, request, context):
        """The kubelet dials the plugin before it answers."""
        self.registrations.append(request)
        plugin = WatchedPlugin(os.path.join(self.folder, request.endpoint))
        try:
            plugin.call("GetDevicePluginOptions", timeout=10)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNKNOWN, f"cannot dial {request.endpoint}")
        with self.changed:
            if not context.is_active():
                plugin.channel.close()
                return b""
            self.plugins[request.resource_name] = plugin
        threading.Thread(target=self.watch, args=(plugin,), daemon=True).start()
        return b""

    def watch(self, plugin):
        for each in plugin.stream():
            with self.changed:
                plugin.lists.append(each)
                self.changed.notify_all()
            self.write_checkpoint()
        with self.changed:
            plugin.ended = True
            self.changed.notify_all()

    def write_checkpoint(self):
        with self.books:
            if self._keeps_checkpoint:
                put(checkpoint.path(self.folder), self.manager.checkpoint())

    def free(self, resource):
        healthy = (i for i, health in self.plugin(resource).health().items() if health == "Healthy")
        with self.books:
            return self.manager.free(resource, healthy)

    def admit(self, pod, resource, *ids, container="main", grant=None):
        """Give a container of "namespace/name" these IDs. `grant` is another plugin's answer."""
        grant = self.allocate(resource, *ids) if grant is None else grant
        with self.books:
            self.manager.forget_ended()
            self.manager.add(pod, container, resource, ids, grant.SerializeToString())
            self._keeps_checkpoint = True
            self.write_checkpoint()
        return grant

    def start_container(self, pod, wanted, container="main"):
        """Admit a container as the kubelet does, with `wanted` counts by resource, in that order.

        Return its IDs by resource.
        """
        given = {}
        for resource, count in wanted.items():
            free = self.free(resource)
            started = time.perf_counter()
            advised = [i for i in self.prefer(resource, count, free) if i in free]
            self.slowest_advice = max(self.slowest_advice, time.perf_counter() - started)
            given[resource] = ids = list(dict.fromkeys([*advised, *free]))[:count]
            grant = self.allocate(resource, *ids).SerializeToString()
            with self.books:
                self.manager.add(pod, container, resource, ids, grant)
        self._keeps_checkpoint = True
        self.write_checkpoint()
        return given

    def end(self, pod):
        with self.books:
            del self.manager.running[pod]

    def restart(self, *, api_server_away=False):
        self.stop()
        self.manager.knows_its_pods = not api_server_away
        self.start()

    def wait_asked(self, times):
        """Until PodResources has been asked so many more times."""
        calls = self.pod_resources_calls + times
        wait_for(lambda: self.pod_resources_calls >= calls, "calls of PodResources")

    def serve_pod_resources(self):
        """The daemon asks here once its config has `[node] kubelet_root` = `root`."""

        def list_pods(_request, context):
            self.pod_resources_calls += 1
            if self.pod_resources_silent:
                context.abort(grpc.StatusCode.UNAVAILABLE, "silent")
            with self.books:
                pods = dict(self.pods) | self.manager.pod_resources()
            answer = podresources_pb2.ListPodResourcesResponse()
            for pod, held in pods.items():
                namespace, name = pod.split("/")
                container = answer.pods.add(name=name, namespace=namespace).containers.add()
                # The real kubelet sends one message for each ID, in no order.
                pairs = [(resource, each) for resource, ids in held.items() for each in ids]
                for resource, device_id in random.sample(pairs, len(pairs)):
                    container.devices.add(resource_name=resource, ids=[device_id])
            return answer.SerializeToString()

        methods = {"List": grpc.unary_unary_rpc_method_handler(list_pods)}
        handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        os.makedirs(self.root / "pod-resources", exist_ok=True)
        self._pod_server = grpc.server(ThreadPoolExecutor(2), [handler])
        self._pod_server.add_insecure_port(f"unix:{self.root}/pod-resources/kubelet.sock")
        self._pod_server.start()

    def close(self):
        self.stop()
        if self._pod_server:
            self._pod_server.stop(None).wait()

    def wait(self, condition, what):
        with self.changed:
            result = self.changed.wait_for(condition, LIMIT)
            seen = {name: str(plugin.health())[:400] for name, plugin in self.plugins.items()}
        assert result, f"waited in vain for {what}; the kubelet has {seen}"
        return result

    def live(self, resource):
        plugin = self.plugins.get(resource)
        return plugin if plugin and plugin.lists and not plugin.ended else None

    def notice_ends(self):
        """Wait for the streams of a stopped daemon to end, so no old list passes for a new one."""
        with self.changed:
            dead = [each for each in self.plugins.values() if not first_listening((each.path,))]
            self.changed.wait_for(lambda: all(each.ended for each in dead), 5)

    def plugin(self, resource):
        """Wait for a live stream of the resource that has brought its first list."""
        return self.wait(lambda: self.live(resource), f"a list of {resource}")

    def expect(self, resource, healthy=(), unhealthy=()):
        """Wait until the resource's list holds exactly these IDs."""
        wanted = dict.fromkeys(map(str, healthy), "Healthy")
        wanted |= dict.fromkeys(map(str, unhealthy), "Unhealthy")

        def matching():
            plugin = self.live(resource)
            return plugin if plugin and plugin.health() == wanted else None

        return self.wait(matching, f"{resource} to be {str(wanted)[:400]}")

    def numa(self, resource):
        devices = self.plugin(resource).lists[-1][1].devices
        return {device.id: [node.id for node in device.topology.nodes] for device in devices}

    def allocate(self, resource, *ids):
        return self.plugin(resource).allocate([str(device_id) for device_id in ids])

    def refusal(self, resource, *ids):
        """The message with which Allocate refuses these IDs."""
        try:
            grant = self.allocate(resource, *ids)
        except grpc.RpcError as error:
            return error.details()
        raise AssertionError(f"{ids} of {resource} were granted: {grant}")

    def prefer(self, resource, size, available=None, must=()):
        plugin = self.plugin(resource)
        request = api.PreferredAllocationRequest()
        available = plugin.health() if available is None else map(str, available)
        request.containers.add(available=available, must_include=map(str, must), size=size)
        answer = plugin.call("GetPreferredAllocation", request.SerializeToString())
        return list(api.PreferredAllocationResponse.FromString(answer).containers[0].ids)


def nodes(grant):
    return sorted(node.host_path for node in grant.devices)
