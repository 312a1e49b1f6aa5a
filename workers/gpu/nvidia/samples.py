"""A card's metrics. The metrics worker adds the pods that hold it, by its UUID."""

from collections.abc import Iterator

from devwarden.proto.status import Sample
from devwarden.workers.gpu.nvidia import offers
from devwarden.workers.gpu.nvidia.monitor import CardMonitor

_GAUGES = {
    "celsius": ("gpu_temperature_celsius", "The GPU's temperature"),
    "watts": ("gpu_power_watts", "The card's power draw"),
    "busy": ("gpu_utilization_ratio", "The share of time in which a kernel ran"),
    "used": ("gpu_memory_used_bytes", "Memory in use"),
    "total": ("gpu_memory_total_bytes", "Memory in all"),
}


def samples(monitor: CardMonitor) -> Iterator[Sample]:
    if not monitor.card:
        return
    on = {"device": offers.name(monitor.card), "uuid": monitor.card.uuid}
    for xid, count in monitor.incidents.xid_counts().items():
        yield Sample("gpu_xids_total", "XIDs, ignored ones too", on | {"xid": str(xid)}, count)
    if not monitor.is_open:
        return
    for key, (name, text) in _GAUGES.items():
        if key in monitor.gauges:
            yield Sample(name, text, on, monitor.gauges[key])
    if "corrected" in monitor.gauges:
        counts = {
            "corrected": monitor.gauges["corrected"],
            "uncorrected": monitor.reading.ecc_errors,
        }
        for kind, value in counts.items():
            labels = on | {"type": kind}
            yield Sample("gpu_ecc_errors_total", "ECC errors since the last reset", labels, value)
    if expected := monitor.history.nvlinks.expected:
        yield Sample("gpu_nvlinks_up", "NVLinks that are up", on, len(monitor.vitals.links))
        yield Sample("gpu_nvlinks_expected", "NVLinks that should be", on, expected)
        yield Sample(
            "gpu_nvlink_errors_total", "Errors on those up", on, monitor.vitals.link_errors
        )
