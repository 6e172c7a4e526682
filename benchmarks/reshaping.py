"""Time a script that reshapes its input for every image, beside Caffe, from the first image on.

    python benchmarks/reshaping.py PYTHON_WITH_CAFFE NET [--pyramid] [--images N] [--size PIXELS]

The images' sides are random, up to `--size`. With `--pyramid` each is also run at the falling
scales of a face detector. netrun starts with an empty kernel cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np


def work(arguments):
    import resource

    import caffe

    net, random = caffe.Net(arguments.net, caffe.TEST), np.random.RandomState(0)
    for blob in (blob for blobs in net.params.values() for blob in blobs):
        blob.data[...] = random.rand(*blob.data.shape) * len(blob.data) / blob.count
    blob, times = net.blobs[net.inputs[0]], []
    for _ in range(arguments.images):
        sizes = [random.randint(arguments.size // 2, arguments.size + 1, 2)]
        while arguments.pyramid and min(sizes[-1]) * 0.709 >= 12:
            sizes.append((sizes[-1] * 0.709).astype(int))
        images = [random.rand(1, blob.shape[1], *size).astype("float32") for size in sizes]
        started = time.time()
        for image in images:
            blob.reshape(*image.shape)
            blob.data[...] = image
            net.forward()
        times.append(time.time() - started)
    print(json.dumps([times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("caffe")
    parser.add_argument("net")
    parser.add_argument("--pyramid", action="store_true")
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--size", type=int, default=400)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(arguments)
        return
    for name, python in (("netrun", sys.executable), ("Caffe", arguments.caffe)):
        with tempfile.TemporaryDirectory() as cache:
            settings = {"NETRUN_CACHE_DIR": cache, "GLOG_minloglevel": "2"}
            command = [python, __file__, *sys.argv[1:], "--work"]
            (first, *rest), peak = json.loads(
                subprocess.check_output(command, env=os.environ | settings)
            )
        print(f"{name}: first image {first:.3g} s, then {np.mean(rest):.3g} s each, peak {peak} MB")


if __name__ == "__main__":
    main()
