"""Time netrun as its users meet it: start-up, whole commands, data loading and long sequences.

    python benchmarks/commands.py [--data FOLDER_OF_IDX_FILES]

With `--data` it also trains LeNet on that set for 10,000 iterations, and compares the whole command
with its bare steps and test passes, and LMDB with memory. "Cold" means an empty kernel cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import netrun
from netrun.data import find_idx_set
from netrun.proto import caffe_pb2
from netrun.runs import read_recipe, use_data

LENET = str(Path(__file__).resolve().parents[1] / "configs" / "lenet.prototxt")
ITERATIONS = 10_000

SEQUENCE_NET = """
solver {{ base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 }}
input: "x" input_shape {{ dim: [{steps}, {batch}, 64] }}
input: "cont" input_shape {{ dim: [{steps}, {batch}] }}
input: "target" input_shape {{ dim: [{steps}, {batch}, {width}] }}
layer {{ name: "h" type: "{kind}" bottom: "x" bottom: "cont" top: "h"
         recurrent_param {{ num_output: {width} weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "loss" type: "EuclideanLoss" bottom: "h" bottom: "target" top: "loss" }}
"""


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def python(*arguments, cold=False):
    """Run a new interpreter, and return its seconds and the first line that it prints."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | ({"NETRUN_CACHE_DIR": empty} if cold else {})
        started = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return time.perf_counter() - started, done.stdout.partition("\n")[0]


def first_step(file, cold):
    return python("-c", f"import netrun; netrun.get_solver({file!r}).step(1)", cold=cold)[0]


def milliseconds_a_step(*solvers, steps):
    """Return each solver's median, over rounds in which they take turns."""
    rounds = [[seconds(solver.step, steps) for solver in solvers] for _ in range(12)][1:]
    return [1e3 * statistics.median(times) / steps for times in zip(*rounds, strict=True)]


def sequence_file(kind, steps, batch, width):
    path = Path(f"{kind}.prototxt")
    path.write_text(SEQUENCE_NET.format(kind=kind, steps=steps, batch=batch, width=width))
    return str(path)


def start_up():
    print(f"import netrun: {min(python('-c', 'import netrun')[0] for _ in range(5)):.2f} s")
    first_step(LENET, cold=False)
    cold, warm = first_step(LENET, cold=True), first_step(LENET, cold=False)
    print(f"LeNet's first test and step: {cold:.1f} s cold, {warm:.1f} s warm")
    for kind in ("LSTM", "GRU"):
        cold = first_step(sequence_file(kind, 1000, 16, 128), cold=True)
        print(f"{kind} of 1,000 steps, first training step: {cold:.1f} s cold")


def configs():
    for path in sorted(Path(LENET).parent.glob("*.prototxt")):
        training, _ = python("-m", "netrun", "train", path, cold=True)
        testing, score = python("-m", "netrun", "test", cold=True)
        print(f"{path.name}: train {training:.1f} s, test {testing:.1f} s, both cold; {score}")


def recurrent_cells():
    for size in (100, 16, 64), (50, 32, 256), (35, 20, 200):
        solvers = [netrun.get_solver(sequence_file(kind, *size)) for kind in ("LSTM", "GRU")]
        lstm, gru = milliseconds_a_step(*solvers, steps=10)
        print(f"T, N, H = {size}: LSTM {lstm:.2f} ms, GRU {gru:.2f} ms a step")


def quiet_solver(folder, database=None):
    recipe = read_recipe(LENET)
    use_data(recipe, folder)
    recipe.param.test_interval = recipe.param.display = 0
    if database is not None:
        source = recipe.train.spec.layer[0].data_param
        source.CopyFrom(
            caffe_pb2.DataParameter(backend="LMDB", source=database, batch_size=source.batch_size)
        )
    return netrun.Solver(recipe)


def full_set(folder):
    options = ("--data", folder, "--max-iter", ITERATIONS)
    whole, _ = python("-m", "netrun", "train", LENET, *options, cold=True)
    _, score = python("-m", "netrun", "test")

    # The same number of steps and test batches, with nothing to load, compile, log or save.
    solver = quiet_solver(folder)
    tests = 1 + ITERATIONS // read_recipe(LENET).param.test_interval
    feed = solver.test_nets[0].layers[0].feed
    solver.step(2)
    solver.test_nets[0].forward()
    bare = seconds(solver.step, ITERATIONS)
    for _ in range(tests * feed.size // feed.batch_size):
        bare += seconds(solver.test_nets[0].forward)
    print(
        f"{ITERATIONS} iterations: {whole:.1f} s cold, {whole / bare:.2f}x the bare work; {score}"
    )

    files = find_idx_set(folder).train
    python("-m", "netrun", "convert_mnist_data", files.images, files.labels, "lmdb")
    memory, lmdb = milliseconds_a_step(solver, quiet_solver(folder, "lmdb"), steps=200)
    print(f"a LeNet step: {memory:.2f} ms from memory, {lmdb:.2f} ms from LMDB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=lambda path: str(Path(path).resolve()))
    folder, home = parser.parse_args().data, Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        start_up()
        recurrent_cells()
        configs()
        if folder:
            full_set(folder)
        os.chdir(home)


if __name__ == "__main__":
    main()
