"""Run the examples in README.md and docs/*.md, or in the pages given.

A page's `sh`, `console`, `python` and `pycon` blocks run in order, in a scratch folder that starts
with the files of `furnish`. An HTML comment on the line before a block changes that:

    <!-- not run -->              skips it
    <!-- file: net.prototxt -->   saves it under this name, whatever its language
"""

import contextlib
import doctest
import io
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image

from netrun.cli import main as netrun_command
from netrun.formats.idx import read_idx, write_idx
from netrun.inference import load_model
from netrun.runs.inputs import BUNDLED

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^(?: *<!-- (?P<note>[^\n]*?) -->\n+)? *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
# Training and timing are cut short, and whatever needs a network or a GPU does nothing.
SHELL_PRELUDE = """
set -e -o pipefail
netrun() {
    case " $* " in
        *" data get "* | *-gpu*) ;;
        *" train "*) command netrun "$@" --max-iter 2 test_initialization=false || exit ;;
        *" time "*) command netrun "$@" --iterations 1 || exit ;;
        *) command netrun "$@" || exit ;;
    esac
}
caffe() { netrun "$@"; }
pip() { :; }
pytest() { :; }
tensorboard() { :; }
"""


def furnish():
    """Fill the working directory with the files that examples may take for granted."""
    images = read_idx(BUNDLED / "mnist-sample/t10k-images-idx3-ubyte.gz")[:100]
    labels = read_idx(BUNDLED / "mnist-sample/t10k-labels-idx1-ubyte.gz")[:100]
    colours = np.pad(images, [(0, 0), (2, 2), (2, 2)])[:, None].repeat(3, axis=1)
    for name, array in {"mnist": images, "fashion-mnist": images, "cifar10": colours}.items():
        Path(name).mkdir()
        for split in ("train", "test" if name == "cifar10" else "t10k"):
            write_idx(Path(name, f"{split}-images-idx{array.ndim}-ubyte"), array)
            write_idx(Path(name, f"{split}-labels-idx1-ubyte"), labels)
    photos = [f"photos/{kind}/{number}.jpg" for kind in ("cat", "dog") for number in range(10)]
    for name, image in zip([*photos, "photo.jpg", "cat.jpg", "digit.png"], images, strict=False):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGB").save(name)

    line = "train configs/lenet.prototxt --data mnist --max-iter 1 --minloglevel 2"
    netrun_command(line.split(), standalone_mode=False)
    run = Path("runs/001-lenet")
    for name in ("net", "lenet", "train_val"):
        shutil.copy(run / "net.prototxt", f"{name}.prototxt")
    for name in ("weights", "pretrained", "lenet", "lenet_iter_1000"):
        shutil.copy(run / "weights.caffemodel", f"{name}.caffemodel")
    shutil.copy(run / "lenet_iter_1.solverstate", "lenet_iter_1000.solverstate")
    Path("deploy.prototxt").write_text(load_model(run).prototxt())
    settings = 'base_lr: 0.01 lr_policy: "fixed" max_iter: 2 test_iter: 1 test_interval: 1000'
    Path("solver.prototxt").write_text(f'net: "train_val.prototxt" {settings}\n')


def run_page(page, folder):
    """Return the number of blocks that ran, and a message for each that failed."""
    os.chdir(folder)
    os.environ["HOME"] = str(folder)
    sys.path.insert(0, str(folder))
    text, count, failures = page.read_text("utf-8"), 0, []
    # A Python layer may name a class of `__main__`.
    script = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(script)
    names.update(np=np, images=np.zeros((1, 1, 28, 28), np.float32))
    for block in BLOCK.finditer(text):
        note, code = block["note"] or "", textwrap.dedent(block["code"])
        if note.startswith("file: "):
            Path(note.removeprefix("file: ")).write_text(code, "utf-8")
        elif note != "not run" and (runner := RUNNERS.get(block["language"])):
            count += 1
            if problem := runner(code, names):
                line = text.count("\n", 0, block.start("code"))
                failures.append(f"{page}:{line}: this example failed\n{code}\n{problem[-1500:]}")
    return count, failures


def run_shell(code, names):
    result = subprocess.run(
        ["bash", "-c", SHELL_PRELUDE + code],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=300,
    )
    return f"{result.stderr}exit status {result.returncode}" if result.returncode else None


def run_console(code, names):
    """Run the lines after a prompt. They may fail only if the transcript shows an error."""
    problem = run_shell("\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", code, re.MULTILINE)), names)
    shown = re.search(r"^error: .*", code, re.MULTILINE)
    if shown is None:
        return problem
    return None if shown[0] in (problem or "") else f"expected `{shown[0]}`, but got:\n{problem}"


def run_python(code, names):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(code, names)
    except Exception:
        return traceback.format_exc()
    return None


def run_session(code, names):
    session, report = doctest.DocTestParser().get_doctest(code, names, "example", None, 0), []
    doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
        session, out=report.append, clear_globs=False
    )
    names.update(session.globs)
    return "".join(report)


RUNNERS = {"sh": run_shell, "console": run_console, "python": run_python, "pycon": run_session}


def main():
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    pages = pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.setdefault("NETRUN_BACKEND", "array")
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NETRUN_DATA_MIRROR"] = Path(scratch).as_uri()
        (furnished := Path(scratch, "furnished")).mkdir()
        os.chdir(furnished)
        furnish()
        for number, page in enumerate(pages):
            folder = shutil.copytree(furnished, Path(scratch, str(number)))
            # A process for each page, so that none depends on what another has set or registered.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                count, failures = process.submit(run_page, page, folder).result()
            print(f"{page.name}: {count - len(failures)} of {count} passed", *failures, sep="\n\n")
            has_failed |= bool(failures)
        os.chdir(ROOT)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
