"""Decides when each pod's emptyDir volumes are kept or deleted. empty_dirs.py has how."""

from collections.abc import Iterator, Sequence

from devwarden.workers.static_pods.empty_dirs import Owner
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.records import Record
from devwarden.workers.static_pods.sources import Refused


def keep(folder: Published) -> Iterator[str]:
    """Move new emptyDir volumes out of the kubelet's reach. Yield what went wrong."""
    for record in folder.records:
        run, manifest = record.run, folder.live(record) or record.manifest_of_run
        if not (run and manifest and manifest.spec.get("volumes")):
            continue
        try:
            if not (manifest == record.current and record.ended == "finished"):
                folder.empty_dirs.keep(manifest, run.uid, run.store)
        except OSError as error:
            yield (
                f"pod {record.current.pod} could lose its emptyDir volumes in a reboot or an edit: "
                f"{error.strerror}; {folder.empty_dirs.kubelet_root} must be one file system, "
                "and among the ReadWritePaths of devwarden.service"
            )


def delete(folder: Published, strays: Sequence[Refused]) -> Iterator[str]:
    """Delete the volumes that no pod can need any more. Yield what went wrong.

    `strays` are the refused files that are no known pod's.
    """
    records = folder.records
    names = {record.current.pod for record in records}

    def is_wanted(owner: Owner) -> bool:
        # If the records were lost, a file that is refused can be that of the store's pod.
        in_doubt = any(each.may_hold(owner.pod) or not each.names for each in strays)
        return (in_doubt and owner.pod not in names) or any(_wants(r, owner) for r in records)

    try:
        folder.empty_dirs.give_up(is_wanted)
        folder.empty_dirs.delete_unused()
    except OSError as error:
        yield f"emptyDir volumes cannot be looked after: {error.filename}: {error.strerror}"


def _wants(record: Record, owner: Owner) -> bool:
    """Return whether the pod may still need the volumes in this store."""
    if owner.digest == record.current.digest:
        return record.ended != "finished"
    is_in_use = record.run and owner.digest == record.run.digest
    is_edits = record.edit and not record.failure and owner.digest == record.edit.digest
    # If the records were lost, the store can be that of the last good manifest.
    is_in_doubt = owner.pod == record.current.pod and not (record.proven or record.ended)
    return bool(is_in_use or is_edits or is_in_doubt)
