"""Two hosts, as network namespaces with a cable between them. Run as a script, this file is their job."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

ADDRESSES = "10.0.0.1", "10.0.0.2"
OPTIONS = "--steps 6 --size 64 --backbone test_resnet --width 16 --no-pretrained --no-report --device cpu --resume"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def remove(host):
    for process in ip("netns", "pids", host).split():
        os.kill(int(process), signal.SIGKILL)
    ip("netns", "delete", host)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    names = [f"varifocal-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(remove, name)
            far_end = "peer", "name", "cable", "netns", names[1]
            ip("-n", names[0], "link", "add", "name", "cable", "type", "veth", *far_end)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr}")
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "dev", "cable", "up")
            ip("-n", name, "link", "set", "dev", "lo", "up")
        yield names


def train_on(hosts, data, folder, **environment):
    """Each host's exit status and messages. Each has a run folder of its own."""
    jobs = []
    for rank, host in enumerate(hosts):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr {ADDRESSES[0]}".split()
        command = [sys.executable, *torchrun, __file__, "train", data, "--out", folder / str(rank), *OPTIONS.split()]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"} | environment
        jobs.append(
            subprocess.Popen(["ip", "netns", "exec", host, *command], env=variables, stderr=subprocess.PIPE, text=True)
        )
    messages = [job.communicate(timeout=400)[1] for job in jobs]
    return [job.returncode for job in jobs], messages


def test_a_run_on_two_hosts_resumes_after_one_is_killed(hosts, shapes, tmp_path):
    statuses, (messages, _) = train_on(hosts, shapes, tmp_path, FATAL_STEP="3")
    assert all(statuses) and "error: another process has stopped" in messages, messages

    statuses, (messages, _) = train_on(hosts, shapes, tmp_path)
    assert statuses == [0, 0] and "in 2 processes" in messages, messages
    assert re.search("resuming from step [23]", messages)  # the kill may cut off the last gradients
    metrics = json.loads((tmp_path / "0/metrics.json").read_text())
    assert metrics["finished"] and metrics["step"] == 6 and not (tmp_path / "1").exists()


if __name__ == "__main__":
    from varifocal import cli
    from varifocal.training.checkpoints import Checkpointer

    def due(checkpointer, _):
        if not checkpointer.is_main_process and str(checkpointer.history.step) == os.environ.get("FATAL_STEP"):
            for process in os.getppid(), os.getpid():  # this host's torchrun, and its worker
                os.kill(process, signal.SIGKILL)
        return True

    Checkpointer.due = due
    cli.main()
