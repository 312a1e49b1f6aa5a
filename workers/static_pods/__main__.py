"""What devwarden-static-pods.service runs: it fails if a manifest is bad.

While the daemon does not publish, as early in a boot, this does so for the pods that ask for no
device. So those run whatever becomes of the daemon. It cannot ask the kubelet about an edit, so it
publishes each pod's last good manifest, and never replaces a pod.
"""

import sys
from contextlib import closing, suppress

from devwarden.proto.text import printable
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import kubelet, published, records, sources
from devwarden.workers.static_pods.empty_dirs import EmptyDirs
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.records import Record, RecordFile
from devwarden.workers.static_pods.sources import Source


def _publish_plain_pods(tree: Tree, found: sources.Sources, folder: Published) -> None:
    file = RecordFile(tree.path(records.FILE))
    folder.adopt(known := file.stored.pods)
    for record, source in list(records.match(known, found)):
        if record and not source:
            folder.withdraw(record)
            known.remove(record)
            print(f"{record.file}: withdrawn")
        elif record and isinstance(source, Source):
            record.take(source)
        elif isinstance(source, Source):
            known.append(Record(source.file, source.manifest))
    for record in known:
        is_ending = any(run.precedes(record.file, record.current.pod) for run in file.stored.ending)
        if not (folder.live(record) or is_ending):
            _publish(tree, record, folder, file)
        if record.edit:
            print(f"{record.file}: its edit is left to the daemon")
    file.save()


def _publish(tree: Tree, record: Record, folder: Published, file: RecordFile) -> None:
    if record.run and not record.ended:
        record.note_lost_run(has_logs=kubelet.has_logs(tree, record.run.uid))
    if record.edit and not record.started:
        record.put_in_force(record.edit)
    current = record.current
    # A job must not begin again if the edit that replaces it has already been started.
    is_replaced = record.passed and not record.failure and current.restart_policy != "Always"
    if not (current.needs or record.ended or is_replaced or current.pod in folder.entries):
        empty_dirs = EmptyDirs(file.stored.kubelet_root)
        folder.put(record, current, record.uid_to_keep(current), empty_dirs, file.save)
        print(f"{record.file}: published")


def main(root: str = "") -> int:
    tree = Tree(root or "/")
    try:
        found = sources.read(tree.path(sources.FOLDER))
        with suppress(BlockingIOError), closing(Published(tree.path(published.FOLDER))) as folder:
            _publish_plain_pods(tree, found, folder)
    except OSError as error:
        print(printable(f"<3>{error.filename}: {error.strerror}"))
        return 1
    for priority, lines in (3, found.errors), (4, found.warnings):
        for line in lines:
            print(f"<{priority}>{printable(line)}")
    return 1 if found.errors else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
