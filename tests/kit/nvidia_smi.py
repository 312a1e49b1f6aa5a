"""A stand-in for the two forms of nvidia-smi that tests/gpu uses, on the files of nvml.c."""

import os
import sys
from pathlib import Path

FOLDER = Path(os.environ["NVML_DOUBLE"])


def read(name):
    return (FOLDER / name).read_text().strip() if (FOLDER / name).exists() else ""


def values(index, card):
    return {
        "index": index,
        "uuid": read(f"{card}/uuid"),
        "name": read(f"{card}/smi_model") or read(f"{card}/model"),
        "pci.bus_id": "0000" + read(f"{card}/address").upper(),
        "memory.total": int(read(f"{card}/bytes")) >> 20,
        "driver_version": read("driver_version"),
        "compute_cap": read(f"{card}/compute"),
        "mig.mode.current": {"0": "Disabled", "1": "Enabled"}.get(read(f"{card}/mig")),
        "temperature.gpu": read(f"{card}/celsius") or None,
    }


def main():
    if not (cards := read("order").split()):
        print("No devices were found")
        sys.exit(6)
    if sys.argv[1] == "-q":
        cuda = int(read("cuda_version"))
        print(f"CUDA Version                              : {cuda // 1000}.{cuda % 1000 // 10}")
        return
    for index, card in enumerate(cards):
        row = map(values(index, card).__getitem__, sys.argv[1].partition("=")[2].split(","))
        print(", ".join("[N/A]" if value is None else str(value) for value in row))


if __name__ == "__main__":
    main()
