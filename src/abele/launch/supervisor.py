"""Starts a keeper for each instance, passes their output on, and ends the run when one fails.

Instances get the environment that `torchrun` gives and meet at the same kind of store. `torchrun`'s own agent is not
used because its store listens on every interface, and because its workers outlive it if it is killed.
"""

import argparse
import contextlib
import json
import os
import queue
import shlex
import signal
import socket
import subprocess
import sys
import threading
from typing import IO, Any

from abele.launch.keeper import GRACE_SECONDS

#: Variables that follow the program to other hosts, by how their names start.
_FORWARDED = ("PATH", "PYTHON", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "ABELE_", "POPTORCH_", "POPART_", "NCCL_", "GLOO_")
_LOOPBACK = "127.0.0.1"
_KEEPER = [sys.executable, "-m", "abele.launch.keeper"]
_PRINTING = threading.Lock()


def _own_address_towards(host: str) -> str | None:
    """This machine's address on the route to `host`, or None if it is `host`. Nothing is sent."""
    try:
        address = socket.gethostbyname(host.rpartition("@")[2])
    except OSError as error:
        raise OSError(f"the host {host!r} is unknown ({error.strerror})") from error
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0]
    return None if own in (address, _LOOPBACK) else own


def _environment(flags: argparse.Namespace, index: int, store: tuple[str, int]) -> dict[str, str]:
    size, replicas = flags.num_instances, flags.num_replicas // flags.num_instances
    neighbours = size // len(flags.hosts)
    place = {"RANK": index, "LOCAL_RANK": index % neighbours}
    values = {
        **place,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": neighbours,
        "MASTER_ADDR": store[0],
        "MASTER_PORT": store[1],
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        **{f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()},
        "OMPI_COMM_WORLD_SIZE": size,
        "OMPI_COMM_WORLD_LOCAL_SIZE": neighbours,
        "POPDIST_NUM_TOTAL_REPLICAS": flags.num_replicas,
        "POPDIST_NUM_LOCAL_REPLICAS": replicas,
        "POPDIST_REPLICA_INDEX_OFFSET": index * replicas,
        "POPDIST_LOCAL_INSTANCE_INDEX": index % neighbours,
        "POPDIST_NUM_IPUS_PER_REPLICA": flags.ipus_per_replica,
        "POPTORCH_CACHE_DIR": flags.executable_cache_path,
        "POPART_CACHE_DIR": flags.executable_cache_path,
        "PYTHONUNBUFFERED": 1,
    }
    forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    return (
        forwarded | flags.variables[index] | {name: str(value) for name, value in values.items() if value is not None}
    )


def _relay(source: IO[bytes], target: IO[bytes] | None, tag: bytes) -> None:
    """Copy whole lines, so that those of different instances never mix."""

    def write(lines: list[bytes]) -> None:
        if target and lines:
            with _PRINTING, contextlib.suppress(BrokenPipeError):
                target.write(b"".join(tag + line for line in lines))
                target.flush()

    rest = bytearray()
    with source:
        while chunk := os.read(source.fileno(), 1 << 16):
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if end:
                write((bytes(rest) + chunk[:end]).splitlines(keepends=True))
                rest.clear()
            rest += chunk[end:]
    write([bytes(rest) + b"\n"] if rest else [])


class _Instance:
    """A keeper here or behind ssh. It stops the program when its lifeline closes, however this process ends."""

    def __init__(self, flags: argparse.Namespace, index: int, host: str, local: bool, store: tuple[str, int]) -> None:
        self.index, self.host = index, host
        theirs, ours = os.pipe()
        self.lifeline = os.fdopen(ours, "wb", buffering=0)
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
        if local:
            stdin = subprocess.DEVNULL if index else None
            self.process = subprocess.Popen([*_KEEPER, str(theirs)], stdin=stdin, pass_fds=[theirs], **options)
        else:
            settings = ["-o", "BatchMode=yes", "-o", "ServerAliveInterval=5", "-o", "ConnectTimeout=20"]
            ssh = ["ssh", *settings, "--", host, shlex.join([*_KEEPER, "0"])]
            self.process = subprocess.Popen(ssh, stdin=theirs, **options)
        os.close(theirs)
        self.relays = []
        shown = index in (flags.only_output_from_instance or [index])
        for name, show in (("stdout", index in (flags.only_stdout_from_instance or [index])), ("stderr", True)):
            tag = f"[1,{index}]<{name}>:".encode() if flags.tag_output == "yes" else b""
            target = getattr(sys, name).buffer if shown and show else None
            self.relays.append(threading.Thread(target=_relay, args=(getattr(self.process, name), target, tag)))
            self.relays[-1].daemon = True
            self.relays[-1].start()
        orders = {"command": flags.command, "directory": os.getcwd(), "pin": flags.process_placement != "disabled"}
        self._send(orders | {"environment": _environment(flags, index, store)})

    def _send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.lifeline.write(json.dumps(message).encode() + b"\n")

    def stop(self, signal_number: int) -> None:
        self._send(signal_number)
        self.lifeline.close()

    def finish(self) -> None:
        try:
            self.process.wait(2 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
        for relay in self.relays:
            relay.join(GRACE_SECONDS)

    def fate(self) -> tuple[int, str]:
        """The exit status as a shell reports it, and in words."""
        status = self.process.returncode
        status = 128 - status if status < 0 else status
        if status - 128 in set(signal.Signals):
            return status, f"was killed by {signal.Signals(status - 128).name}"
        return status, f"exited with status {status}"


def launch(flags: argparse.Namespace) -> int:
    """Run the instances to their end, and give the exit status."""
    routes = [_own_address_towards(host) for host in flags.hosts]
    listener = socket.create_server((next(filter(None, routes), _LOOPBACK), 0), backlog=socket.SOMAXCONN)
    address = listener.getsockname()
    #: Instances that have ended, and the numbers of signals that have arrived.
    events: queue.SimpleQueue[_Instance | int] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: events.put(number))

    def watch(instance: _Instance) -> None:
        instance.process.wait()
        events.put(instance)

    instances: list[_Instance] = []
    finished: list[int] = []
    event: _Instance | int = signal.SIGTERM
    try:
        for index in range(flags.num_instances):
            position = index * len(flags.hosts) // flags.num_instances
            instances.append(_Instance(flags, index, flags.hosts[position], routes[position] is None, address))
            threading.Thread(target=watch, args=(instances[-1],), daemon=True).start()
            if flags.verbose:
                print(f"poprun: instance {index} runs on {flags.hosts[position]}", file=sys.stderr)
        # Torch takes a while to load. The instances start meanwhile, and wait in the listener's queue.
        from torch.distributed import TCPStore

        from abele.runtime.distributed import ENDED

        store = TCPStore(
            address[0], address[1], is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        for _ in instances:
            event = events.get()
            if isinstance(event, int) or event.process.returncode:
                break
            finished.append(event.index)
            store.set(ENDED, str(finished[0]))
        else:
            return 0
    finally:
        for instance in instances:
            instance.stop(signal.SIGINT if event == signal.SIGINT else signal.SIGTERM)
        for instance in instances:
            instance.finish()
    if isinstance(event, int):
        return 128 + event
    status, fate = event.fate()
    print(f"poprun: instance {event.index} on {event.host} {fate}, so all were stopped.", file=sys.stderr)
    if finished:
        print(f"poprun: instance {finished[0]} had already ended. Did it have fewer batches?", file=sys.stderr)
    return status
