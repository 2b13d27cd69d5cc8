"""Many processes: the same weights as one, and a clean end when one fails."""

import ast
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import distributed_program
import psutil
import pytest
import torch
from torch.testing import assert_close

import popdist
import popdist.poptorch
import poptorch
from abele.launch.flags import parse
from abele.launch.keeper import share_of

POPRUN = [sys.executable, "-m", "abele.launch"]
PROGRAM = [sys.executable, distributed_program.__file__]


@pytest.fixture(scope="module")
def one_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "4")
        return distributed_program.train()


def check_weights(folder, instances, expected):
    """Gives the addresses that the run listened on."""
    addresses = set()
    for index in range(instances):
        weights, listening = torch.load(folder / f"{index}.pt")
        assert_close(weights, expected)
        addresses |= listening
    return addresses


def test_four_instances_match_one_and_listen_on_loopback_only(one_process, tmp_path):
    subprocess.run([*POPRUN, "--num-instances=4", "--num-replicas=4", *PROGRAM, tmp_path], check=True)
    assert check_weights(tmp_path, 4, one_process) == {"127.0.0.1"}


def test_two_instances_under_torchrun_match_one(one_process, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"POPDIST_NUM_TOTAL_REPLICAS": "4"}
    subprocess.run([*torchrun, "--nproc-per-node=2", PROGRAM[1], tmp_path], check=True, env=environment)
    check_weights(tmp_path, 2, one_process)


TWO_HOSTS = """
set -e
unshare --net sleep 300 >/dev/null 2>&1 & export OTHER=$!
trap 'kill $OTHER' EXIT
while [ "$(readlink /proc/$OTHER/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add near type veth peer name far netns $OTHER || exit 77
ip link set lo up; ip address add 192.0.2.1/24 dev near; ip link set near up
nsenter --net -t $OTHER sh -ec 'ip link set lo up; ip address add 192.0.2.2/24 dev far; ip link set far up'
"$@"
"""
#: Stands in for ssh: it runs its last argument in the other namespace, with as little environment as ssh gives.
SSH = """#!/bin/sh
for last; do :; done
cd /; exec nsenter --net -t "$OTHER" env -i PYTHONPATH="$PYTHONPATH" /bin/sh -c "$last"
"""


def test_two_hosts_match_one_process(one_process, tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs unshare, nsenter, ip and the right to make network namespaces")
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o700)
    poprun = [*POPRUN, "--host=192.0.2.1,192.0.2.2", "--num-replicas=4", *PROGRAM, tmp_path]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    status = subprocess.run([*isolated, "bash", "-c", TWO_HOSTS, "hosts", *poprun], env=environment).returncode
    if status == 77:
        pytest.skip("cannot make a virtual network cable between two namespaces")
    assert status == 0
    assert check_weights(tmp_path, 2, one_process) == {"192.0.2.1", "192.0.2.2"}


def start(program, *flags):
    """Two instances, each with a worker. Gives poprun and all the processes below it."""
    prelude = (
        "import os, signal, subprocess, time; rank = int(os.environ['RANK'])\n"
        "worker = subprocess.Popen(['sleep', '300'])\n"
    )
    command = [*POPRUN, "--num-instances", "2", *flags, sys.executable, "-c", prelude + program]
    poprun = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert sorted(poprun.stdout.readline() for _ in range(2)) == [f"[1,{i}]<stdout>:ready\n" for i in range(2)]
    return poprun, psutil.Process(poprun.pid).children(recursive=True)


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(processes) == 6
    for _ in range(100):
        psutil.wait_procs(processes, timeout=0.1)
        if not any(map(running, processes)):
            return
    pytest.fail("a process was left running")


def test_an_instance_that_raises_ends_the_run():
    poprun, processes = start(
        "import popdist; popdist.init(); print('ready')\n"
        "if rank == 0: input(); raise ValueError('bad batch')\n"
        "popdist.synchronize()"
    )
    errors = poprun.communicate("\n", timeout=30)[1]
    assert poprun.returncode == 1
    assert "ValueError: bad batch" in errors and "instance 0 on localhost exited with status 1" in errors
    assert_all_end(processes)


@pytest.mark.parametrize("connects", ["pass", "hvd.init()"])
def test_waiting_for_an_instance_that_ended_without_an_error_fails(connects):
    poprun, processes = start(
        "import horovod.torch as hvd, abele.runtime.distributed as distributed; distributed._BYSTANDER_SECONDS = 0\n"
        f"{connects}; print('ready')\n"
        "input() if rank == 0 else hvd.barrier()"
    )
    errors = poprun.communicate("\n", timeout=30)[1]
    assert poprun.returncode == 1
    assert "Instance 1 of 2 cannot reach" in errors
    assert_all_end(processes)


def test_instances_wait_for_weeks_each_time_that_they_connect():
    program = (
        "import torch, horovod.torch as hvd, popdist\n"
        "for init in (popdist.init, hvd.init):\n"
        "    init(); group = torch.distributed.group.WORLD\n"
        "    waits = group._get_backend(torch.device('cpu')).options._timeout, group.get_group_store().timeout\n"
        "    print(min(waits).days, int(hvd.allreduce(torch.tensor(1), op=hvd.Sum)))\n"
        "    del group; hvd.shutdown()"
    )
    command = [*POPRUN, "--num-instances=2", "--tag-output=no", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True, timeout=60).splitlines() == ["24 2"] * 4


def test_a_killed_instance_ends_even_one_that_ignores_requests_to_stop():
    poprun, processes = start("signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready'); time.sleep(300)")
    next(p for p in processes if "-c" in p.cmdline() and p.environ()["RANK"] == "1").kill()
    assert "instance 1 on localhost was killed by SIGKILL" in poprun.communicate(timeout=30)[1]
    assert poprun.returncode == 137
    assert_all_end(processes)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_instances_end_with_poprun(number):
    poprun, processes = start("print('ready'); time.sleep(300)")
    poprun.send_signal(number)
    poprun.communicate(timeout=30)
    assert poprun.returncode
    assert_all_end(processes)


def test_instances_get_their_place_and_cores_of_their_own():
    names = "RANK POPDIST_REPLICA_INDEX_OFFSET POPDIST_NUM_IPUS_PER_REPLICA OMP_NUM_THREADS".split()  # noqa: SIM905
    program = f"import os; print([[int(os.environ[name]) for name in {names}], os.sched_getaffinity(0)])"
    flags = ["--num-instances=2", "--num-replicas=6", "--ipus-per-replica=4", "--tag-output=no"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    lines = subprocess.check_output([*POPRUN, *flags, sys.executable, "-c", program], text=True, env=environment)
    (first, own), (second, others) = sorted(map(ast.literal_eval, lines.splitlines()))
    assert (first[:3], second[:3]) == ([0, 0, 4], [1, 3, 4])
    if len(cores := os.sched_getaffinity(0)) > 1:
        assert not own & others and own | others <= cores
        assert 1 <= first[3] <= len(own) and 1 <= second[3] <= len(others)


def test_flags_of_a_real_launch_script(monkeypatch):
    monkeypatch.setenv("KEPT", "yes")
    flags = parse(
        ["-vv", "--host", "a,b", "--num-instances=4", "--num-replicas", "16", "--ipus-per-replica=2", "--num-ilds=1"]
        + ["--vipu-partition=p", "--update-partition=yes", "--mpi-global-args=--tag-output --mca btl tcp"]
        + ["--mpi-local-args", "-x KEPT -x 'A=b c' -x ABSENT", "--instance-mpi-local-args=1:-x A=d"]
        + ["--numa-aware", "yes", "--mpi-global-args", "--allow-run-as-root"]
        + ["python3", "train.py", "--host", "mine", "-v"]
    )
    assert (flags.hosts, flags.command) == (["a", "b"], ["python3", "train.py", "--host", "mine", "-v"])
    assert flags.variables[:2] == [{"KEPT": "yes", "A": "b c"}, {"KEPT": "yes", "A": "d"}]


@pytest.mark.parametrize(
    ("argv", "phrase"),
    [
        (["--num-instances=2", "--num-replicas=3", "true"], "shared evenly"),
        (["--num-instances=0", "true"], "above 0"),
        (["--num-instance=2", "true"], "unrecognized"),
        ([], "name the program"),
    ],
)
def test_bad_flags(argv, phrase, capsys):
    with pytest.raises(SystemExit):
        parse(argv)
    assert phrase in capsys.readouterr().err


def test_cores_are_divided():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [share_of(cores, index, 2) for index in range(2)] == [cores[:2], cores[2:]]
    assert [share_of(cores, index, 8) for index in range(3)] == [[[0]], [[4]], [[1]]]
    assert share_of(cores, 0, 9) == []


def test_alone_a_program_is_the_only_instance():
    assert not popdist.isPopdistEnvSet()
    assert popdist.execute_on_instances({0}, abs, -1) == 1 and popdist.execute_on_instances({1}, abs, -1) is None
    options = popdist.poptorch.Options(ipus_per_replica=2).clone()
    assert (options.replication_factor, options.Distributed.numProcesses) == (1, 1)
    with pytest.raises(RuntimeError, match="Cannot call `replicationFactor`"):
        options.replicationFactor(2)


def test_a_loaded_model_takes_the_place_of_the_instance_that_loads_it(tmp_path, monkeypatch):
    def loaded_place():
        own = poptorch.load(tmp_path / "run").options.Distributed
        return own.processId, own.numProcesses

    monkeypatch.setenv("ABELE_BACKEND", "replay")
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        model = poptorch.trainingModel(distributed_program.Net(), popdist.poptorch.Options())
        model.compileAndExport(tmp_path / "run", torch.ones(2, 4))
        patch.setenv("RANK", "1")
        assert loaded_place() == (1, 2)
    assert loaded_place() == (0, 1)


def test_a_real_horovod_wins_even_from_the_end_of_the_path(tmp_path):
    (tmp_path / "horovod" / "torch").mkdir(parents=True)
    (tmp_path / "horovod" / "__init__.py").touch()
    (tmp_path / "horovod" / "torch" / "__init__.py").touch()
    program = "import sys; sys.path.append(sys.argv[1]); import horovod.torch; print(horovod.torch.__file__)"
    found = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert Path(found.stdout.strip()).is_relative_to(tmp_path)
