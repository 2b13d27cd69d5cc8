"""Runs one instance on its share of the host's cores, and leaves none of its processes behind.

Its argument is the descriptor of a lifeline from `poprun`. The first line says what to run. A second line, or the
end of the stream, says to stop.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

#: How long a program has to end after it is asked to.
GRACE_SECONDS = 5
_SIOCGIFADDR, _PR_SET_PDEATHSIG = 0x8915, 1


def _physical_cores() -> list[list[int]]:
    """The CPUs that this process may use, with the hardware threads of each core together."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())


def share_of(cores: list[list[int]], index: int, count: int) -> list[list[int]]:
    """Instance `index` of `count` gets whole cores if there are enough, else one hardware thread, else nothing."""
    if len(cores) < count:
        threads = [[cpu] for core in cores for cpu in core]
        return [threads[index]] if len(threads) >= count else []
    return cores[index * len(cores) // count : (index + 1) * len(cores) // count]


def _interface_towards(address: str) -> str | None:
    """Left alone, Gloo listens on whatever the host's name resolves to, which may be too public or unreachable."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24] == own:
                    return name
    return None


def _prepare(environment: dict[str, str], pin: bool) -> None:
    share = share_of(_physical_cores(), int(environment["LOCAL_RANK"]), int(environment["LOCAL_WORLD_SIZE"]))
    if pin and share:
        os.sched_setaffinity(0, [cpu for core in share for cpu in core])
    environment.setdefault("OMP_NUM_THREADS", str(len(share) or 1))
    if interface := _interface_towards(environment["MASTER_ADDR"]):
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
        environment.setdefault("NCCL_SOCKET_IFNAME", interface)


def main(descriptor: int) -> int:
    lifeline = os.fdopen(descriptor, "rb", buffering=0, closefd=False)
    orders = json.loads(lifeline.readline())
    environment = os.environ | orders["environment"]
    _prepare(environment, orders["pin"])
    prctl = ctypes.CDLL(None).prctl
    try:
        program = subprocess.Popen(
            orders["command"],
            cwd=orders["directory"],
            env=environment,
            stdin=None if descriptor else subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"poprun: cannot run the program: {error}", file=sys.stderr)
        return 127

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, number)

    def stop_when_told() -> None:
        send(int(lifeline.readline() or signal.SIGTERM))
        threading.Event().wait(GRACE_SECONDS)
        send(signal.SIGKILL)

    threading.Thread(target=stop_when_told, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda number, _: send(number))
    status = program.wait()
    send(signal.SIGKILL)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
