"""A card's metrics. The metrics worker adds the pods that hold it, by its UUID."""

from collections.abc import Iterator

from devwarden.proto.status import Sample
from devwarden.workers.gpu.nvidia import offers
from devwarden.workers.gpu.nvidia.watch import Watch

_GAUGES = {
    "celsius": ("gpu_temperature_celsius", "The GPU's temperature"),
    "watts": ("gpu_power_watts", "The card's power draw"),
    "busy": ("gpu_utilization_ratio", "The share of time in which a kernel ran"),
    "used": ("gpu_memory_used_bytes", "Memory in use"),
    "total": ("gpu_memory_total_bytes", "Memory in all"),
}


def samples(watch: Watch) -> Iterator[Sample]:
    if not watch.card:
        return
    on = {"device": offers.name(watch.card), "uuid": watch.card.uuid}
    for xid, count in watch.xid_counts.items():
        yield Sample("gpu_xids_total", "XIDs, ignored ones too", on | {"xid": str(xid)}, count)
    if not watch.is_open:
        return
    for key, (name, text) in _GAUGES.items():
        if key in watch.gauges:
            yield Sample(name, text, on, watch.gauges[key])
    if "corrected" in watch.gauges:
        counts = {"corrected": watch.gauges["corrected"], "uncorrected": watch.reading.ecc_errors}
        for kind, value in counts.items():
            labels = on | {"type": kind}
            yield Sample("gpu_ecc_errors_total", "ECC errors since the last reset", labels, value)
    if expected := watch.history.expected_links:
        yield Sample("gpu_nvlinks_up", "NVLinks that are up", on, len(watch.vitals.links))
        yield Sample("gpu_nvlinks_expected", "NVLinks that should be", on, expected)
        yield Sample("gpu_nvlink_errors_total", "Errors on those up", on, watch.vitals.link_errors)
