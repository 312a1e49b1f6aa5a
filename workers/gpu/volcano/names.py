"""The names that Volcano's scheduler and pods rely on, and the unit that speaks to them."""

MEMORY = "volcano.sh/gpu-memory"
NUMBER = "volcano.sh/gpu-number"
ALLOCATED = "VOLCANO_GPU_ALLOCATED"
TOTAL = "VOLCANO_GPU_MEMORY_TOTAL"

INDEX = "volcano.sh/gpu-index"
PREDICATE_TIME = "volcano.sh/predicate-time"
ASSIGNED = "volcano.sh/gpu-assigned"
UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"
LOCK = "gpu"
# Our own: how many of a pod's GPU containers have been served, while some have not.
SERVED = "devwarden-gpu-containers-served"

UNIT = "nvidia/volcano"
# Seconds for which an Allocate tries a failing API server.
RETRY_FOR = 10.0
# Covers that, and the two requests of the probe that follows.
PATIENCE = 25.0
