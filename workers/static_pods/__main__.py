"""What devwarden-static-pods.service runs: it fails if a manifest is bad.

While the daemon does not publish, as early in a boot, this does so for the pods that ask for no
device. So those run whatever becomes of the daemon. It cannot ask the kubelet about an edit, so it
publishes each pod's last good manifest, and never replaces a pod.
"""

import sys
from contextlib import closing, suppress

from devwarden.proto.text import printable
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import kubelet, records, sources
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.records import Record


def _publish_plain_pods(tree: Tree, found: sources.Sources, folder: Published) -> None:
    folder.adopt()
    files = records.match(folder.records, found)
    for record in [each for each in folder.records if each not in files]:
        folder.withdraw(record)
        folder.records.remove(record)
        print(f"{record.file}: withdrawn")
    for record in folder.records:
        ending = (run.precedes(record.file, record.current.pod) for run in folder.stored.ending)
        if not (folder.live(record) or any(ending)):
            _publish(tree, record, folder)
        if record.edit:
            print(f"{record.file}: its edit is left to the daemon")
    folder.file.save()


def _publish(tree: Tree, record: Record, folder: Published) -> None:
    if record.run and not record.ended:
        record.note_lost_run(has_logs=kubelet.has_logs(tree, record.run.uid))
    if record.edit and not record.started:
        record.put_in_force(record.edit)
    current = record.current
    # A job must not begin again if the edit that replaces it has already been started.
    is_replaced = record.passed and not record.failure and current.restart_policy != "Always"
    if not (current.needs or record.ended or is_replaced or current.pod in folder.entries):
        folder.put(record, current)
        print(f"{record.file}: published")


def main(root: str = "") -> int:
    tree = Tree(root or "/")
    try:
        found = sources.read(tree.path(sources.FOLDER))
        with suppress(BlockingIOError), closing(Published(tree)) as folder:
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
