"""Time ResNet-20's training step on one rank and on two, each with a core of its own.

    python benchmarks/ranks.py [PYTHON_WITH_PYTORCH] [--steps N] [--batch N]

With that Python, PyTorch's DistributedDataParallel runs over gloo on the same two cores. Last comes
an estimate for more ranks, from the step time and the size of the gradients. Needs Linux.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import twins

ROUNDS = 5

NETWORKS = {"10 Gb/s Ethernet": (1.25e9, 50e-6), "100 Gb/s InfiniBand": (12.5e9, 2e-6)}
"""The bytes a second that a host can send, and the seconds that a message takes. Assumed."""
RANKS_PER_HOST = 16
SMALL_SUMS = 2
"""Beside the gradients, a step sums the losses, and the requests to stop."""


def netrun_rank(rank, net, folder):
    """Return a function that takes so many steps, and the bytes that each step sums."""
    solver = twins.netrun_solver(net, folder / f"resnet20-{rank}.prototxt")
    return solver.step, sum(4 * blob.count for x in solver.net.params.values() for blob in x)


def torch_rank(rank, net, folder):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
    wrap = partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    return twins.torch_steps(net, "cpu", channels_last=True, wrap=wrap), None


def work(arguments):
    """Be one rank. The first prints its median seconds a step, and the bytes that a step sums."""
    rank = int(os.environ.get("PMI_RANK", "0"))
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    build = {"netrun": netrun_rank, "torch": torch_rank}[arguments.worker]
    step, size = build(rank, partial(twins.resnet20, batch=arguments.batch), arguments.folder)
    step(3)
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        step(arguments.steps)
        times.append((time.perf_counter() - started) / arguments.steps)
    if rank == 0:
        print(json.dumps([statistics.median(times), size]))


def measure(arguments, python, worker, ranks):
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    with tempfile.TemporaryDirectory() as folder:
        command = [mpiexec, "-n", ranks, python, __file__, "--worker", worker, "--folder", folder]
        command += ["--steps", arguments.steps, "--batch", arguments.batch]
        env = os.environ | {
            "NETRUN_THREADS": "1",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        output = subprocess.check_output(list(map(str, command)), env=env)
    return json.loads(output.splitlines()[-1])


def estimated_step(step, size, ranks, bandwidth, latency):
    """Add Rabenseifner's all-reduce, in which a host's ranks share its link, and the small sums."""
    messages = (2 + SMALL_SUMS) * math.log2(ranks)
    return step + messages * latency + 2 * size * (1 - 1 / ranks) * RANKS_PER_HOST / bandwidth


def main(arguments):
    batch = arguments.batch
    alone, size = measure(arguments, sys.executable, "netrun", 1)
    paired, _ = measure(arguments, sys.executable, "netrun", 2)
    rows = [("netrun", 1, alone), ("netrun", 2, paired)]
    if arguments.peer:
        rows.append(("PyTorch DDP, gloo", 2, measure(arguments, arguments.peer, "torch", 2)[0]))
    print("| | Ranks | ms a step | Images/s | Of twice one netrun rank |\n|---|---|---|---|---|")
    for name, ranks, step in rows:
        share = f"{alone / step:.0%}" if ranks == 2 else ""
        print(f"| {name} | {ranks} | {1000 * step:.1f} | {ranks * batch / step:,.0f} | {share} |")
    if arguments.peer:
        print(f"\nTwo netrun ranks are {rows[2][2] / paired:.2f} times as fast as PyTorch's.")

    print(f"\nEstimate, from a step of {1000 * paired:.1f} ms that sums {size / 1e6:.2f} MB:\n")
    print(
        "| Network | Ranks | ms a step | Images/s | Of that many lone ranks |\n" + "|---" * 5 + "|"
    )
    for name, network in NETWORKS.items():
        for ranks in (64, 1024):
            step = estimated_step(paired, size, ranks, *network)
            speed = f"{1000 * step:.1f} | {ranks * batch / step:,.0f} | {alone / step:.0%}"
            print(f"| {name} | {ranks:,} | {speed} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", nargs="?", help="a Python that has PyTorch")
    parser.add_argument("--steps", type=int, default=20, help=f"in each of {ROUNDS} rounds")
    parser.add_argument("--batch", type=int, default=128, help="of each rank")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    (work if parsed.worker else main)(parsed)
