"""Race trained models in `netrun.dnn` against OpenCV 4's `cv2.dnn`, and time `netrun predict`.

    python benchmarks/opencv.py PEER_PYTHON PHOTO NET.prototxt[:1x3x240x320] ...

PEER_PYTHON is an interpreter that has OpenCV 4. Each net's weights are the .caffemodel beside it,
and a .json there may give its `mean` and `scale`, on which a detector's work depends. Both sides
run the same code, `setInput` and `forward`, in processes of their own that take turns.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import numpy as np

# Long enough for the other side's threads to have stopped spinning.
PAUSE = 0.1


def serve(module, prototxt, weights, blob_file, seconds):
    """Save the net's outputs. Then, for each line on stdin, print a round's median seconds."""
    net = import_module(module).readNetFromCaffe(prototxt, weights)
    blob, names = np.load(blob_file), net.getUnconnectedOutLayersNames()

    def once():
        started = time.perf_counter()
        net.setInput(blob)
        return net.forward(names), time.perf_counter() - started

    np.save(f"{blob_file}.{module}.npy", np.concatenate([x.ravel() for x in once()[0]]))
    print("ready", flush=True)
    for _ in sys.stdin:
        times = [once()[1] for _ in range(3)]
        end = time.perf_counter() + float(seconds)
        while time.perf_counter() < end:
            times.append(once()[1])
        print(statistics.median(times), flush=True)


def prepare(given, photo, folder):
    """Return the arguments of `serve` for one net, and those of `netrun predict`."""
    from netrun.inference import Predictor

    name, sizes = re.fullmatch(r"(.*?)(?::([\dx]+))?", given).groups()
    net, shape = Path(name), sizes and [int(size) for size in sizes.split("x")]
    weights, notes = net.with_suffix(".caffemodel"), net.with_suffix(".json")
    stated = json.loads(notes.read_text()) if notes.exists() else {}
    settings = {key: np.ravel(stated[key]).tolist() for key in ("mean", "scale") if key in stated}
    predictor = Predictor(net, weights, shape=shape, **settings)
    steps = predictor.preprocessing
    np.save(
        folder / "blob.npy", [steps.apply(steps.decode(photo.read_bytes(), predictor.channels))]
    )
    # OpenCV reads no training nets.
    (folder / "deploy.prototxt").write_text(predictor.model.prototxt())
    flags = [f"--{key}={','.join(map(str, values))}" for key, values in settings.items()]
    flags += [f"--shape={sizes}"] if sizes else []
    return [folder / "deploy.prototxt", weights, folder / "blob.npy"], [net, weights, photo, *flags]


def race(pythons, files, rounds, seconds):
    """Return each side's median seconds, and the largest difference between their outputs."""
    with ExitStack() as stack:
        sides = []
        for module, python in pythons.items():
            command = [python, __file__, "--serve", module, *map(str, files), str(seconds)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            sides.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            if sides[-1].stdout.readline().strip() != "ready":
                sys.exit(f"{module} could not run {files[1]}")
        times = [[one_round(side) for side in sides] for _ in range(rounds)]
    ours, theirs = (np.load(f"{files[2]}.{module}.npy") for module in pythons)
    return *np.median(times, axis=0), np.abs(ours - theirs).max()


def one_round(side):
    time.sleep(PAUSE)
    print(file=side.stdin, flush=True)
    return float(side.stdout.readline())


def predict_seconds(arguments, rounds):
    """Return the median of the whole command, after a run that fills the kernel cache."""
    command, times = [sys.executable, "-m", "netrun", "predict", *map(str, arguments)], []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer_python")
    parser.add_argument("photo", type=Path)
    parser.add_argument("nets", nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a round")
    args = parser.parse_args()
    pythons, ratios = {"netrun.dnn": sys.executable, "cv2.dnn": args.peer_python}, []
    print("| Net | netrun, ms | OpenCV, ms | Ratio | Largest difference | `netrun predict`, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for given in args.nets:
        with tempfile.TemporaryDirectory() as folder:
            files, arguments = prepare(given, args.photo, Path(folder))
            ours, theirs, difference = race(pythons, files, args.rounds, args.seconds)
        ratios.append(theirs / ours)
        print(
            f"| {arguments[0].stem} | {1e3 * ours:.3g} | {1e3 * theirs:.3g} | {ratios[-1]:.2f} "
            f"| {difference:.0e} | {predict_seconds(arguments, min(args.rounds, 5)):.2f} |",
            flush=True,
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
