"""Parses the command line."""

import argparse
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from devwarden.proto.flags import FLAGS

# These are the exit codes of monitoring plugins.
OK, WARNING, CRITICAL, UNKNOWN = range(4)


class CommandError(Exception):
    """The command could not do its job. The text is printed as one line."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        from importlib.metadata import version

        print("devwarden", version("devwarden"))
        parser.exit()


def _not_negative(kind: type[float], what: str, text: str) -> float:
    with suppress(ValueError):
        if kind(text) >= 0:
            return kind(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not {what}")


_seconds = partial(_not_negative, float, "a number of seconds")
_count = partial(_not_negative, int, "a count")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="devwarden",
        description="Offers a node's RDMA adapters, CPU pools and GPUs to the kubelet.",
        epilog="A flag that sets a path or a setting has a variable: --run-dir, DEVWARDEN_RUN_DIR.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, entry: str, text: str, settings: Iterable[str]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.set_defaults(entry=entry)
        for key in settings:
            flag, spelling = FLAGS[key], "--" + key.replace("_", "-")
            spellings = (spelling, spelling[1:]) if flag.one_dash else (spelling,)
            command.add_argument(*spellings, metavar=flag.metavar, help=flag.help)
        return command

    everything, client = FLAGS, ("run_dir", "config")
    device = "a device's name, ID or PCI address, such as mlx5_0, cpu4 or card1"
    add("run", "run:main", "run the daemon", everything)
    add("try", "trial:main", "show the daemon at work, beside a stand-in kubelet", ("host_root",))
    discover = add("discover", "discover:main", "show what this config would serve", everything)
    check = add("check", "check:main", "check the config, the pool files and the node", everything)
    topology = add("topology", "topology:main", "draw the machine, with its devices", everything)
    report = add("report", "report:main", "write an archive for a bug report", everything)
    report.add_argument(
        "--output", metavar="FILE", help="a new .tar.gz; by default, in this folder"
    )
    status = add("status", "status:main", "show resources and devices, and why any fail", client)
    status.add_argument("device", nargs="?", metavar="DEVICE", help=f"{device}, to show in full")
    status.add_argument("--watch", action="store_true", help="keep showing changes")
    status.add_argument("--all", action="store_true", help="give every device a row of its own")
    drain = add("drain", "drain:drain", "take devices out of scheduling", client)
    drain.add_argument("--reason", default="", metavar="TEXT", help="shown by status")
    drain.add_argument("--wait", action="store_true", help="return once nothing holds them")
    undrain = add("undrain", "drain:undrain", "return drained devices", client)
    undrain.add_argument("--clear", action="store_true", help="forget its XIDs, if it probes clean")
    verify = add("verify", "repair:verify", "test free adapters and GPUs", client)
    for command in (drain, undrain, verify):
        several = f"{device}; a range, such as cpu2-3; or a resource"
        command.add_argument("devices", nargs="*", metavar="DEVICE", help=several)
        command.add_argument("--all", action="store_true", help="every device")
    for command in (discover, check, topology, status, drain, undrain, verify):
        command.add_argument("--json", action="store_true", help="print JSON")
    repair = add("repair", "repair:repair", "pause or resume repair, or end a quarantine", client)
    actions = "pause or resume all repair, or release the devices from their quarantine"
    repair.add_argument("action", choices=("pause", "resume", "release"), help=actions)
    repair.add_argument("devices", nargs="*", metavar="DEVICE", help=device)
    add("reload", "reload:main", "apply a changed config, or say why it is refused", client)
    text = "print the ResourceClaimTemplate for a job, to fit this node"
    claim = add("claim", "claim:main", text, client)
    claim.add_argument("--gpus", type=_count, default=0, metavar="N", help="whole GPUs")
    claim.add_argument("--cpus", type=_count, default=0, metavar="N", help="exclusive CPUs")
    claim.add_argument("--no-hcas", action="store_true", help="leave out the GPUs' HCAs")
    claim.add_argument("--name", help="the template's name; by default, gpus-N-cpus-N")
    pod = "a static pod, as NAME, NAMESPACE/NAME or its file's name"
    restart = add("restart", "restart:main", "run a static pod anew, with its data", client)
    restart.add_argument("pod", metavar="POD", help=pod)
    how = restart.add_mutually_exclusive_group()
    how.add_argument("--move", action="store_true", help="let it take other adapters")
    how.add_argument("--retry-edit", action="store_true", help="try an edit that was taken back")
    wait = add("wait", "wait:main", "wait until resources or static pods are ready", client)
    names = f"a resource, or {pod}; with none, every resource, in any health"
    wait.add_argument("names", nargs="*", metavar="NAME", help=names)
    wait.add_argument("--pods", action="store_true", help="wait for every static pod")
    for command in (drain, wait):
        command.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="wait no longer")
    wait.add_argument("--any-health", action="store_true", help="do not wait for a Healthy device")
    return parser
