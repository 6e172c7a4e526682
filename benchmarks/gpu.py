"""Check and time netrun on a GPU, in under ten minutes.

    pip install '.[test,cuda13]' torch
    python benchmarks/gpu.py [--gpu N] [--only PART,PART] [--torch PYTHON_WITH_PYTORCH]

Each part runs in a process of its own, under a time limit, and a failure does not stop the rest.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import twins

ROOT = Path(__file__).resolve().parents[1]
BUDGET = 590
"""Seconds for all parts together. Those that it leaves no time for are reported as failed."""
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
NETRUN = [sys.executable, "-m", "netrun"]
CONTESTANTS = ("netrun", "torch", "torch-channels-last")


class Checks:
    def __init__(self, arguments, folder):
        self.arguments, self.folder = arguments, folder
        self.deadline = time.monotonic() + BUDGET

    def parts(self):
        """Return each part with its limit in seconds. The likeliest to teach something lead."""
        kernels = ROOT / "tests/cuda/test_kernels.py"
        others = [ROOT / "tests/cuda" / name for name in ("test_training.py", "test_blobs.py")]
        return {
            "device": (30, lambda: self.run([*NETRUN, "device_query", "--gpu", "0"])),
            "layers": (120, lambda: self.pytest(kernels, "-k", "not array")),
            "accuracy": (60, self.train_lenet),
            **{name: (150, lambda name=name: self.race(name)) for name in twins.NETS},
            "solvers": (120, lambda: self.pytest(*others, "-k", "not array")),
            "plain": (120, lambda: self.pytest(kernels, "-k", "array")),
        }

    def report(self, name, limit, part):
        started = time.monotonic()
        self.part_deadline = min(self.deadline, started + limit)
        try:
            verdict, text = "passed", part()
        except subprocess.CalledProcessError as error:
            verdict, text = "FAILED", "\n".join((error.stdout + error.stderr).splitlines()[-40:])
        except subprocess.TimeoutExpired:
            verdict, text = "FAILED", "It ran out of time."
        except ValueError as error:
            verdict, text = "FAILED", str(error)
        print(f"== {name}: {verdict} in {time.monotonic() - started:.0f} s\n{text}", flush=True)
        return verdict == "passed"

    def run(self, command):
        return subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            timeout=max(1, self.part_deadline - time.monotonic()),
            capture_output=True,
            text=True,
            check=True,
        ).stdout.strip()

    def pytest(self, *arguments):
        return self.run([*PYTEST, *arguments]).splitlines()[-1]

    def train_lenet(self):
        self.run([*NETRUN, "train", ROOT / "configs/lenet.prototxt", "--gpu", "0"])
        line = self.run([*NETRUN, "test", "--gpu", "0"]).splitlines()[0]
        if float(line.removeprefix("accuracy = ")) < 0.95:
            raise ValueError(f"{line}, which is under 0.95")
        return line

    def race(self, net):
        times, lines = {}, []
        for who in CONTESTANTS:
            python = sys.executable if who == "netrun" else self.arguments.torch
            try:
                times[who] = float(self.run([python, __file__, "--time", who, net]))
                lines.append(f"{who}: {1e3 * times[who]:.3g} ms a step")
            except subprocess.CalledProcessError as error:
                if who == "netrun":
                    raise
                lines.append(f"{who} did not run: {error.stderr.strip().splitlines()[-1]}")
            except subprocess.TimeoutExpired:
                if who == "netrun":
                    raise
                lines.append(f"{who} ran out of time")
        own = times.pop("netrun")
        if times:
            lines.append(f"netrun is {min(times.values()) / own:.2f}x as fast as PyTorch")
        return "\n".join(lines)


def seconds_a_step(who, net):
    """Return the median over rounds of a fifth of a second. Each ends by reading the loss."""
    if who == "netrun":
        import netrun

        netrun.set_mode_gpu()
        steps = twins.netrun_solver(twins.NETS[net], Path("net.prototxt")).step
    else:
        import torch

        torch.backends.cudnn.benchmark = True
        steps = twins.torch_steps(twins.NETS[net], "cuda", channels_last=who != "torch")

    def timed(count):
        started = time.perf_counter()
        steps(count)
        return (time.perf_counter() - started) / count

    steps(3)
    count = max(3, round(0.2 / timed(3)))
    return statistics.median(timed(count) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gpu", help="the GPU's number, as `nvidia-smi` lists it")
    parser.add_argument("--only", help="parts, with commas between them")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        print(seconds_a_step(*arguments.time))
        return
    if arguments.gpu:
        os.environ |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": arguments.gpu}
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    # Without a GPU the tests would pass on their stand-in, and prove nothing.
    os.environ["NETRUN_TEST_HARDWARE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(arguments, folder)
        parts = checks.parts()
        names = arguments.only.split(",") if arguments.only else list(parts)
        if unknown := set(names) - set(parts):
            parser.error(f"{', '.join(unknown)}: the parts are {', '.join(parts)}")
        failed = [name for name in names if not checks.report(name, *parts[name])]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
