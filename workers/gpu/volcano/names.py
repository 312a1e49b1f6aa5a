"""The annotations that Volcano's scheduler reads and writes."""

INDEX = "volcano.sh/gpu-index"
ASSIGNED = "volcano.sh/gpu-assigned"
UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"
LOCK = "gpu"
# This annotation is ours. It counts a pod's served GPU containers while some are still unserved.
SERVED = "devwarden-gpu-containers-served"
