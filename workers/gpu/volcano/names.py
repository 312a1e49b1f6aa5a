"""The names that Volcano's scheduler and pods rely on."""

from devwarden.proto.kinds import VOLCANO_RESOURCES

MEMORY, NUMBER = VOLCANO_RESOURCES["share"], VOLCANO_RESOURCES["number"]
ALLOCATED = "VOLCANO_GPU_ALLOCATED"
TOTAL = "VOLCANO_GPU_MEMORY_TOTAL"

INDEX = "volcano.sh/gpu-index"
ASSIGNED = "volcano.sh/gpu-assigned"
UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"
LOCK = "gpu"
# Our own: how many of a pod's GPU containers have been served, while some have not.
SERVED = "devwarden-gpu-containers-served"
