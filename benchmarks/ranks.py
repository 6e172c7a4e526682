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
from pathlib import Path

import numpy as np

BLOCKS = [(16 << stage, 2 if stage and not n else 1) for stage in range(3) for n in range(3)]
"""The width and the stride of each."""
RATE, MOMENTUM, DECAY = 0.001, 0.9, 0.0005
ROUNDS = 5

NETWORKS = {"10 Gb/s Ethernet": (1.25e9, 50e-6), "100 Gb/s InfiniBand": (12.5e9, 2e-6)}
"""The bytes a second that a host can send, and the seconds that a message takes. Assumed."""
RANKS_PER_HOST = 16
SMALL_SUMS = 2
"""Beside the gradients, a step sums the losses, and the requests to stop."""


def prototxt(batch):
    import netrun

    layers, net = netrun.layers, netrun.NetSpec()

    def unit(x, width, size, stride=1):
        x = layers.Convolution(
            x,
            num_output=width,
            kernel_size=size,
            stride=stride,
            pad=size // 2,
            bias_term=False,
            weight_filler={"type": "msra"},
        )
        return layers.Scale(layers.BatchNorm(x, in_place=True), bias_term=True, in_place=True)

    shapes = [{"dim": [batch, 3, 32, 32]}, {"dim": [batch]}]
    net.data, net.label = layers.Input(shape=shapes, ntop=2)
    x = layers.ReLU(unit(net.data, 16, 3), in_place=True)
    for width, stride in BLOCKS:
        branch = unit(layers.ReLU(unit(x, width, 3, stride), in_place=True), width, 3)
        shortcut = x if stride == 1 else unit(x, width, 1, stride)
        x = layers.ReLU(layers.Eltwise(shortcut, branch), in_place=True)
    x = layers.Pooling(x, pool=netrun.params.Pooling.AVE, global_pooling=True)
    x = layers.InnerProduct(x, num_output=10, weight_filler={"type": "xavier"})
    net.loss = layers.SoftmaxWithLoss(x, net.label)
    settings = f'base_lr: {RATE} lr_policy: "fixed" momentum: {MOMENTUM} weight_decay: {DECAY}'
    return f"solver {{ {settings} }}\n{net.to_proto()}"


def netrun_rank(rank, images, labels, folder):
    """Return a function that takes so many steps, and the bytes that each step sums."""
    import netrun

    (path := folder / f"resnet20-{rank}.prototxt").write_text(prototxt(len(images)))
    solver = netrun.get_solver(path)
    solver.net.blobs["data"].data[...], solver.net.blobs["label"].data[...] = images, labels
    return solver.step, sum(4 * blob.count for x in solver.net.params.values() for blob in x)


def torch_rank(rank, images, labels, folder):
    import torch
    from torch import nn

    def unit(inputs, width, size, stride=1):
        convolution = nn.Conv2d(inputs, width, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width))

    class Block(nn.Module):
        def __init__(self, width, stride):
            super().__init__()
            first = unit(width // stride, width, 3, stride)
            self.branch = nn.Sequential(first, nn.ReLU(inplace=True), unit(width, width, 3))
            self.shortcut = nn.Identity() if stride == 1 else unit(width // 2, width, 1, stride)

        def forward(self, x):
            return (self.branch(x) + self.shortcut(x)).relu_()

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
    model = nn.Sequential(
        unit(3, 16, 3),
        nn.ReLU(inplace=True),
        *(Block(*block) for block in BLOCKS),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    ).to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    images = torch.from_numpy(images).to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)

    def step(count):
        for _ in range(count):
            nn.functional.cross_entropy(model(images), torch.from_numpy(labels)).backward()
            sgd.step()
            sgd.zero_grad()

    return step, sum(4 * param.numel() for param in model.parameters())


def work(arguments):
    """Be one rank. The first prints its median seconds a step, and the bytes that a step sums."""
    rank = int(os.environ.get("PMI_RANK", "0"))
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    random = np.random.default_rng(rank)
    images = random.standard_normal((arguments.batch, 3, 32, 32), "float32")
    build = {"netrun": netrun_rank, "torch": torch_rank}[arguments.worker]
    step, size = build(rank, images, random.integers(10, size=arguments.batch), arguments.folder)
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
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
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
