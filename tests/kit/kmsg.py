"""The kernel's log of a host tree: a plain file in the format of /dev/kmsg."""

import time

KERNEL_ERROR, PROGRAMS_ERROR = 3, 11


class Kmsg:
    def __init__(self, root):
        self.path = root / "dev/kmsg"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        self._serial = 0

    def log(self, *lines, priority=KERNEL_ERROR):
        """Each record is followed by a line of its properties, as those of drivers are."""
        records = []
        for line in lines:
            self._serial += 1
            text, stamp = line.replace("\n", r"\x0a"), int(time.monotonic() * 1e6)
            records.append(f"{priority},{self._serial},{stamp},-;{text}\n SUBSYSTEM=pci\n")
        with open(self.path, "a") as file:
            file.write("".join(records))
