"""The names that Volcano's scheduler and pods rely on."""

from devwarden.proto.kinds import VOLCANO_RESOURCES

MEMORY, NUMBER = VOLCANO_RESOURCES["share"], VOLCANO_RESOURCES["number"]
ALLOCATED = "VOLCANO_GPU_ALLOCATED"
TOTAL = "VOLCANO_GPU_MEMORY_TOTAL"

INDEX = "volcano.sh/gpu-index"
ASSIGNED = "volcano.sh/gpu-assigned"
UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"
LOCK = "gpu"
# This annotation is ours. It counts a pod's served GPU containers while some are still unserved.
SERVED = "devwarden-gpu-containers-served"
