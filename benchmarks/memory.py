"""Checks that memory stays flat over many solver steps, and over many nets made and dropped.

python benchmarks/memory.py [--steps 100000] [--nets 1000]
"""

import argparse
import gc
import sys
import tempfile
from pathlib import Path

import psutil

import netrun

SAMPLE = Path(__file__).parents[1] / "configs" / "mnist-sample"
NET = f"""solver {{ base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 display: 100 average_loss: 10
  test_iter: 2 test_interval: 1000 }}
layer {{ name: "data" type: "Data" top: "x" top: "y"
  transform_param {{ scale: 0.004 crop_size: 24 }}
  data_param {{ backend: IDX batch_size: 8 shuffle: true
    source: "{SAMPLE.as_posix()}/train-images-idx3-ubyte"
    label_source: "{SAMPLE.as_posix()}/train-labels-idx1-ubyte" }} }}
layer {{ name: "h" type: "Convolution" bottom: "x" top: "h"
  convolution_param {{ num_output: 8 kernel_size: 4 stride: 4 weight_filler {{ type: "msra" }} }} }}
layer {{ name: "drop" type: "Dropout" bottom: "h" top: "h" }}
layer {{ name: "scores" type: "InnerProduct" bottom: "h" top: "scores"
  inner_product_param {{ num_output: 10 weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "y" top: "loss" }}
"""
MOST_GROWTH_MB = 10


def is_flat(name, count, work):
    """Print the resident memory after each tenth of the work. The first warms up."""
    sizes = []
    for _ in range(10):
        work(count // 10)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(f"{count:,} {name}, MB:", *(f"{size:.1f}" for size in sizes), flush=True)
    # The allocator returns memory in bursts, so single readings swing.
    return min(sizes[-3:]) - min(sizes[1:4]) < MOST_GROWTH_MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--nets", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.prototxt")
        path.write_text(NET)

        def make_and_drop(count):
            for _ in range(count):
                netrun.Net(path, netrun.TRAIN).forward()

        steps_are_flat = is_flat("steps", arguments.steps, netrun.get_solver(path).step)
        nets_are_flat = is_flat("nets", arguments.nets, make_and_drop)
    sys.exit(0 if steps_are_flat and nets_are_flat else "memory grows")


if __name__ == "__main__":
    main()
