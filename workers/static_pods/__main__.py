"""What devwarden-static-pods.service runs: it fails if a manifest is bad.

While the daemon does not publish, as early in a boot, this does so for the pods that ask for no
device. So those run whatever becomes of the daemon.
"""

import sys
from contextlib import closing, suppress

from devwarden.proto.text import printable
from devwarden.workers.static_pods import published, sources
from devwarden.workers.static_pods.empty_dirs import USUAL_ROOT, EmptyDirs
from devwarden.workers.static_pods.published import Published


def _publish_plain_pods(found: sources.Sources, folder: Published) -> None:
    files = folder.by_source(found.manifests)
    for source in files.keys() - found.manifests.keys():
        folder.remove(files[source])
        print(f"{source}: withdrawn")
    for source, manifest in found.manifests.items():
        file = files.get(source, source)
        taken = source not in files and source in folder.manifests
        if manifest and not manifest.needs and not taken and folder.manifests.get(file) != manifest:
            folder.put(file, manifest)
            print(f"{source}: published")


def main(root: str = "") -> int:
    try:
        found = sources.read(root + sources.FOLDER)
        path, empty_dirs = root + published.FOLDER, EmptyDirs(root + USUAL_ROOT)
        with suppress(BlockingIOError), closing(Published(path, empty_dirs)) as folder:
            _publish_plain_pods(found, folder)
    except OSError as error:
        print(printable(f"<3>{error.filename}: {error.strerror}"))
        return 1
    for priority, lines in (3, found.errors), (4, found.warnings):
        for line in lines:
            print(f"<{priority}>{printable(line)}")
    return 1 if found.errors else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
