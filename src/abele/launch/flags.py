"""The command line of `poprun`."""

import argparse
import itertools
import os
import shlex
import sys
from collections.abc import Sequence

import abele

#: These set up IPU partitions and the Poplar runtime. Each takes a value.
INERT = [
    "vipu-partition",
    "vipu-allocation",
    "vipu-cluster",
    "vipu-server-host",
    "vipu-server-port",
    "vipu-server-timeout",
    "update-partition",
    "reset-partition",
    "remove-partition",
    "num-ilds",
    "sync-type",
    "ipu-link-routing-type",
    "print-topology",
    "numa-aware",
    "offline-mode",
    "offline-target",
    "host-subnet",
    "distribute-ssh-keys",
    "synchronise-python-venv",
    "synchronise-poplar-sdk",
    "autoreport-dir",
]
_MPI = ("--mpi-global-args", "--mpi-local-args", "--instance-mpi-local-args")
_VERBOSE = ("-v", "--vv", "--verbose")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _instances(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "poprun",
        allow_abbrev=False,
        description="Run several instances of a program, which share the replicas of its model.",
        epilog="Accepted without effect, since they concern IPUs: " + ", ".join(f"--{flag}" for flag in INERT),
    )
    add = parser.add_argument
    add("--num-instances", type=_count, help="processes over all hosts (default: one for each host)")
    add("--num-replicas", type=_count, help="replicas over all instances (default: one for each instance)")
    add("--ipus-per-replica", type=_count, help="what popdist.getNumIpusPerReplica() returns")
    add("-H", "--host", action="append", default=[], help="hosts to run on, separated by commas and reached by ssh")
    add("--mpi-global-args", action="append", default=[], help="of these, only -x NAME[=VALUE] has an effect")
    add("--mpi-local-args", action="append", default=[], help="the same")
    add("--instance-mpi-local-args", action="append", default=[], help="the same for one instance, as INDEX:ARGS")
    add("--executable-cache-path", help="where compiled code is cached")
    add("--process-placement", default="spread", help="'disabled' leaves instances free to use any core")
    add("--only-output-from-instance", type=_instances, action="extend", help="hide the other instances' output")
    add("--only-stdout-from-instance", type=_instances, action="extend", help="hide only their standard output")
    add("--tag-output", choices=("yes", "no"), default="yes", help="start each line with its instance")
    add(*_VERBOSE, dest="verbose", action="count", default=0, help="say where each instance runs")
    add("--version", action="version", version=f"poprun (Abele {abele.__version__})")
    for flag in INERT:
        add(f"--{flag}", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The flags, with `hosts` a list, the counts filled in and `variables` holding each instance's exports."""
    parser = _parser()
    flags = parser.parse_args(_with_mpi_values_attached(sys.argv[1:] if argv is None else argv))
    flags.command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    flags.hosts = [host.strip() for hosts in flags.host for host in hosts.split(",") if host.strip()] or ["localhost"]
    flags.num_instances = flags.num_instances or len(flags.hosts)
    flags.num_replicas = flags.num_replicas or flags.num_instances
    if not flags.command:
        parser.error("name the program to run, as in: poprun --num-instances 2 python train.py")
    if flags.num_replicas % flags.num_instances:
        parser.error(f"{flags.num_replicas} replicas cannot be shared evenly by {flags.num_instances} instances")
    if flags.num_instances % len(flags.hosts):
        parser.error(f"{flags.num_instances} instances cannot be shared evenly by {len(flags.hosts)} hosts")
    try:
        common = _exports(flags.mpi_global_args + flags.mpi_local_args)
        own = [text.partition(":") for text in flags.instance_mpi_local_args]
        flags.variables = [
            _values(common + _exports([text for number, _, text in own if int(number) == index]))
            for index in range(flags.num_instances)
        ]
    except ValueError as error:
        parser.error(f"cannot read the MPI arguments: {error}")
    return flags


def _with_mpi_values_attached(argv: Sequence[str]) -> list[str]:
    """Argparse takes the value in `--mpi-global-args --tag-output` for a flag."""
    words, position = list(argv), 0
    while position < len(words) - 1 and words[position].startswith("-") and words[position] != "--":
        flag, following = words[position : position + 2]
        if flag in _MPI:
            words[position : position + 2] = [f"{flag}={following}"]
        elif flag.startswith("--") and "=" not in flag and flag not in _VERBOSE or flag == "-H":
            position += 1
        position += 1
    return words


def _exports(texts: list[str]) -> list[str]:
    return [word for text in texts for flag, word in itertools.pairwise(shlex.split(text)) if flag == "-x"]


def _values(exports: list[str]) -> dict[str, str]:
    parts = [export.partition("=") for export in exports]
    return {
        name: value if equals else os.environ[name] for name, equals, value in parts if equals or name in os.environ
    }
