import json
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from netrun.formats.datum import encode_datum
from netrun.formats.db import create_database
from netrun.formats.weights import read_weights
from netrun.runs import Run, prepare

NET = """
solver { type: "Adam" base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" max_iter: 30 }
layer {
  name: "in" type: "ImageData" top: "data" top: "label" include { phase: TRAIN }
  image_data_param { source: "gone.txt" new_height: 6 new_width: 6 batch_size: 8 }
  transform_param { scale: 0.0039 crop_size: 5 mirror: true mean_value: 128 }
}
layer {
  name: "hidden" type: "InnerProduct" bottom: "data" top: "hidden"
  inner_product_param { num_output: 8 weight_filler { type: "xavier" } }
}
layer { name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" }
layer {
  name: "last" type: "InnerProduct" bottom: "hidden" top: "last"
  inner_product_param { num_output: 10 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "last" bottom: "label" top: "loss" }
"""
# Sorted by class, as people's data is. Each class is one primary colour, with noise.
NAMES, LABELS = ["blue", "green", "red"], np.repeat([0, 1, 2], 10)
BGR = np.random.default_rng(0).integers(50, size=(30, 3, 6, 6), dtype=np.uint8)
BGR[np.arange(30), LABELS] += 200
RGB = BGR[:, ::-1].transpose(0, 2, 3, 1)


def folder(root="photos", records=range(30)):
    for n in records:
        Path(root, NAMES[LABELS[n]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB[n]).save(f"{root}/{NAMES[LABELS[n]]}/photo {n}.png")
    return root


def text(name, lines):
    Path(name).write_text("\n".join(lines))
    return name


def listing():
    folder()
    return text("all.txt", (f"photos/{NAMES[k]}/photo {n}.png {k}" for n, k in enumerate(LABELS)))


def table():
    means = 1000 + BGR.mean((2, 3))
    rows = (f"{n},{b},{g},{r},{NAMES[LABELS[n]]}" for n, (b, g, r) in enumerate(means))
    return text("table.csv", ["id,b,g,r,colour", *rows])


def npz():
    np.savez("arrays.npz", images=RGB, labels=np.eye(3)[LABELS])
    return "arrays.npz"


def npy():
    np.save("X.npy", BGR / 255)
    np.save("y.npy", LABELS + 1)
    return "X.npy"


def hdf5():
    with h5py.File("set.h5", "w") as file:
        file["data"], file["label"] = BGR, [NAMES[k] for k in LABELS]
    return "set.h5"


def lmdb():
    with create_database("db", "lmdb") as writer:
        for n, k in enumerate(LABELS):
            writer.put(b"%02d" % n, encode_datum(BGR[n], k))
    return "db"


def idx():
    Path("idx").mkdir()
    for split, step in (("train", 1), ("t10k", 10)):
        for kind, array in (("images-idx4", BGR[::step]), ("labels-idx1", LABELS[::step])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            Path(f"idx/{split}-{kind}-ubyte").write_bytes(header + array.astype("u1").tobytes())
    text("idx/classes.txt", NAMES)
    return "idx"


@pytest.fixture(autouse=True)
def net(project):
    Path("net.prototxt").write_text(NET)


def weights(run):
    stored = read_weights(Run.open(run).find_weights())
    return {name: [blob.array.tobytes() for blob in blobs] for name, blobs in stored.items()}


@pytest.mark.parametrize(
    ("write", "names"),
    [
        (folder, NAMES),
        (listing, []),
        (table, NAMES),
        (npz, ["0", "1", "2"]),
        (npy, ["1", "2", "3"]),
        (hdf5, NAMES),
        (lmdb, []),
        (idx, NAMES),
    ],
)
def test_each_kind_of_data_is_learned_and_resumes_bit_for_bit(project, write, names):
    line = f"train net.prototxt --data {write()} random_seed=1"
    log = project.run(line).stderr
    assert "and 3 to test on" in log
    assert "Layer `last` gets `num_output: 3`, not 10" in log
    assert Run.latest().class_names() == names
    assert project.accuracy() == 1

    project.run(f"{line} max_iter=7")
    assert "Resuming from" in project.run(f"{line} max_iter=11 --resume").stderr
    project.run("train --resume max_iter=30")
    assert weights("runs/002-net") == weights("runs/001-net")


def test_a_run_without_a_seed_is_repeated_by_its_own_net(project):
    project.run(f"train net.prototxt --data {table()} max_iter=3 hidden.num_output=5")
    project.run("train runs/001-net/net.prototxt")
    assert weights("runs/002-net") == weights("runs/001-net")


def test_other_data_is_scored_whole_and_by_the_names_of_its_classes(project):
    project.run(f"train net.prototxt --data {folder()} random_seed=1")
    assert "3 records that were held out" in project.run("test --data photos").stderr
    result = project.run(f"test --data {folder('reds', range(20, 30))} --json")
    assert "10 records in all" in result.stderr
    assert json.loads(result.stdout)["tests"][0]["accuracy"] == 1
    Path("reds/red").rename("reds/pink")
    assert "does not know: `pink`" in project.run("test --data reds", 1).stderr


def test_fine_tuning_keeps_all_but_a_last_layer_that_does_not_fit(project):
    project.run(f"train net.prototxt --data {folder()} max_iter=2")
    start = "--weights runs/001-net/weights.caffemodel max_iter=0"
    project.run(f"train net.prototxt --data {folder('two', range(20))} {start}")
    before, after = weights("runs/001-net"), weights("runs/002-net")
    assert after["hidden"] == before["hidden"]
    assert len(after["last_2"][1]) == 2 * 4


def test_a_table_is_standardized_by_its_training_rows_alone():
    rows = [f"{n * n},7,{n % 2}" for n in range(20)]
    recipe = prepare("net.prototxt", ["batch_size=18"], text("t.csv", ["a,b,label", *rows]))
    net = recipe.train.build()
    net.forward()
    columns = net.blobs["data"].data.reshape(18, 2)
    np.testing.assert_allclose([columns.mean(0), columns.std(0)], [[0, 0], [1, 0]], atol=1e-6)


def test_errors_point_at_the_right_layer_after_one_was_added(project):
    Path("net.prototxt").write_text(NET.replace('bottom: "last"', 'bottom: "lsat"'))
    message = project.run(f"train net.prototxt --data {table()}", 1).stderr
    assert 'layer { name: "loss"' in message


def test_numbers_are_predicted_with_one_output(project):
    Path("net.prototxt").write_text(NET.replace("SoftmaxWithLoss", "EuclideanLoss"))
    rows = [f"{n / 7},{n}" for n in range(20)]
    data = text("t.csv", ["price,size", *rows])
    log = project.run(f"train net.prototxt --data {data} --label price").stderr
    assert "gets `num_output: 1`" in log
    assert Run.latest().class_names() == []


@pytest.mark.parametrize(
    ("name", "classes"), [("lenet", 3), ("lenet-torch3", 3), ("tdnn", 3), ("autoencoder", 784)]
)
def test_bundled_configs_fit_photos(name, classes):
    net = prepare(f"configs/{name}.prototxt", data=folder()).train.build()
    net.forward()
    assert len(list(net.params.values())[-1][0].data) == classes


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("photos/red", "has no labels"),
        ("photos/red/'photo 20.png'", "give the set's folder"),
        ("photo", "did you mean `photos`"),
        ("cifar10", "netrun data get cifar10"),
        ("one", "only one class, `blue`"),
        ("table.csv --label color", "did you mean `colour`"),
        ("table.csv --label g", "labels such as"),
        ("photos holdout=1", "`holdout` must be"),
    ],
)
def test_data_that_cannot_be_learned_is_named(project, data, message):
    folder(), folder("one", range(10)), table()
    assert message in project.run(f"train net.prototxt --data {data}", 1).stderr
    assert not Path("runs").exists()


def renumber_photos():
    for n, path in enumerate(sorted(Path("photos").glob("*/*"))):
        path.rename(path.with_name(f"{n}.png"))


def reverse_table():
    header, *rows = Path("table.csv").read_text().splitlines()
    text("table.csv", [header, *reversed(rows)])


@pytest.mark.parametrize("command", ["test", "train --resume max_iter=4"])
@pytest.mark.parametrize(
    ("make", "change", "setting"),
    [(folder, renumber_photos, ""), (table, reverse_table, ""), (npz, tuple, "holdout=0.5")],
)
def test_a_run_is_never_tested_on_what_it_was_trained_on(project, command, make, change, setting):
    project.run(f"train net.prototxt --data {make()} max_iter=2")
    before = Run.latest().net_file.read_text()
    change()
    assert "the run was trained on" in project.run(f"{command} {setting}", 1).stderr
    assert Run.latest().net_file.read_text() == before


def test_equal_records_may_lie_on_both_sides(project):
    text("same.csv", ["a,b,label", *["0,1,x", "1,0,y"] * 15])
    project.run("train net.prototxt --data same.csv max_iter=2")
    assert "trained on" not in project.run("test").stderr


def test_scoring_a_copy_of_the_training_data_warns(project):
    project.run(f"train net.prototxt --data {folder()} max_iter=2")
    assert "trained on 27 of the 30" in project.run(f"test --data {folder('copy')}").stderr


def test_a_damaged_picture_ends_neither_training_nor_predicting(project):
    project.run(f"train net.prototxt --data {folder()} max_iter=2")
    damaged = Path("photos/green/photo 12.png")
    damaged.write_bytes(damaged.read_bytes()[:60])
    assert "photo 12.png" in project.run("train --resume max_iter=30").stderr
    assert project.accuracy() == 1
    result = project.run("predict photos --top 1 --csv", 1)
    assert "photo 12.png" in result.stderr
    assert len(result.stdout.splitlines()) == 1 + 29


def test_pictures_that_all_fail_are_an_error(project):
    project.run(f"train net.prototxt --data {folder()} max_iter=2")
    for path in Path("photos").glob("*/*"):
        path.write_bytes(path.read_bytes()[:60])
    assert "cannot read" in project.run("train --resume max_iter=4", 1).stderr
