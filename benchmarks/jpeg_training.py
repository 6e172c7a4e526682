"""Times `netrun train` and `netrun test` on JPEG files, beside a PyTorch DataLoader loop.

    python benchmarks/jpeg_training.py PYTHON_WITH_TORCH

Both sides resize generated photos to 72x72, crop 64x64 at random, mirror, and train the same small
net with SGD. Whole commands are timed, start-up included, and netrun starts with no compiled
kernels. PyTorch's time is the best over the numbers of workers given.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, SIDE, CROP, BATCH = 10, 72, 64, 64
FILTERS = (16, 32, 64)


def write_photos(folder, count, seed):
    """Write smooth, grainy 500x375 pictures, in which a class has a tint of its own."""
    random = np.random.default_rng(seed)
    tints = np.random.default_rng(2).integers(100, size=(CLASSES, 3))
    grain = random.integers(20, size=(375, 500, 3), dtype=np.uint8)
    for number in range(count):
        label = number % CLASSES
        coarse = (random.integers(120, size=(12, 16, 3)) + tints[label]).astype(np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize((500, 375)))
        path = folder / f"class{label}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(smooth.clip(0, 235) + grain).save(path, quality=90)


def prototxt(iterations):
    text = f"""
    solver {{ base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" max_iter: {iterations}
              test_interval: 0 }}
    layer {{ name: "photos" type: "ImageData" top: "x0" top: "label"
             image_data_param {{ batch_size: {BATCH} new_height: {SIDE} new_width: {SIDE} }}
             transform_param {{ crop_size: {CROP} mirror: true
                                mean_value: 128 scale: 0.0078125 }} }}
    """
    for n, filters in enumerate(FILTERS):
        text += f"""
        layer {{ name: "conv{n}" type: "Convolution" bottom: "x{n}" top: "c{n}"
                 convolution_param {{ num_output: {filters} kernel_size: 3 pad: 1
                                      weight_filler {{ type: "xavier" }} }} }}
        layer {{ name: "relu{n}" type: "ReLU" bottom: "c{n}" top: "c{n}" }}
        layer {{ name: "pool{n}" type: "Pooling" bottom: "c{n}" top: "x{n + 1}"
                 pooling_param {{ kernel_size: 2 stride: 2 }} }}
        """
    return f"""{text}
    layer {{ name: "scores" type: "InnerProduct" bottom: "x{len(FILTERS)}" top: "scores"
             inner_product_param {{ num_output: {CLASSES} weight_filler {{ type: "xavier" }} }} }}
    layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
    """


class Photos:
    """What torchvision's ImageFolder does with Resize, RandomCrop and RandomHorizontalFlip."""

    def __init__(self, folder, training):
        self.files, self.training = sorted(Path(folder).glob("*/*.jpg")), training

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        import torch

        file, slack = self.files[number], SIDE - CROP
        image = Image.open(file).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        x, y = torch.randint(slack + 1, (2,)).tolist() if self.training else (slack // 2,) * 2
        pixels = torch.from_numpy(np.array(image.crop((x, y, x + CROP, y + CROP))))
        if self.training and torch.rand(1) < 0.5:
            pixels = pixels.flip(1)
        return (pixels.permute(2, 0, 1).float() - 128) / 128, int(file.parent.name[5:])


def run_torch(job, iterations, workers):
    import torch
    from torch import nn

    layers = []
    for before, filters in zip((3, *FILTERS), FILTERS, strict=False):
        layers += [nn.Conv2d(before, filters, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features = FILTERS[-1] * (CROP >> len(FILTERS)) ** 2
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, CLASSES))
    net = net.to(memory_format=torch.channels_last)
    training = job == "train"
    photos = Photos(f"photos/{job}", training)
    loader = torch.utils.data.DataLoader(
        photos, BATCH, shuffle=training, num_workers=workers, persistent_workers=workers > 0
    )
    if not training:
        net.load_state_dict(torch.load("net.pt"))
        with torch.inference_mode():
            right = sum((net(x).argmax(1) == y).sum().item() for x, y in loader)
        print(f"accuracy = {right / len(photos):g}")
        return
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    batches = (batch for _ in range(iterations) for batch in loader)
    for _, (x, y) in zip(range(iterations), batches, strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    torch.save(net.state_dict(), "net.pt")


def timed(folder, *command):
    """Return a command's seconds, and the first line that it printed."""
    environment = {**os.environ, "NETRUN_CACHE_DIR": str(folder / "kernels")}
    start = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout.partition("\n")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", help="a Python that has PyTorch and Pillow")
    parser.add_argument("--images", type=int, default=3200, help="in each of the two sets")
    parser.add_argument("--iterations", type=int, default=250)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--torch", choices=["train", "test"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.torch:
        run_torch(args.torch, args.iterations, args.workers[0])
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "net.prototxt").write_text(prototxt(args.iterations))
        for seed, part in enumerate(("train", "test")):
            write_photos(folder / "photos" / part, args.images, seed)
        for job, words in (("train", ["net.prototxt", "--data", "photos"]), ("test", [])):
            ours, our_score = timed(folder, sys.executable, "-m", "netrun", job, *words)
            peer = [Path(args.peer).absolute(), Path(__file__).resolve(), "-", "--torch", job]
            peer += ["--iterations", args.iterations, "--workers"]
            theirs, their_score = min(timed(folder, *peer, count) for count in args.workers)
            print(
                f"{job}: netrun {ours:.1f} s, PyTorch {theirs:.1f} s, {theirs / ours:.2f}x",
                *filter(None, [our_score, their_score]),
                sep="; ",
            )


if __name__ == "__main__":
    main()
