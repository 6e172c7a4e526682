import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netrun
from netrun import NetrunError
from netrun.inference import predict

MODEL = "deploy.prototxt weights.caffemodel"
COPY = 'layer { name: "copy" type: "Scale" bottom: "data" top: "copy" }'
RGB = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
BGR = RGB.transpose(2, 0, 1)[::-1]


def seen(inputs, model, **settings):
    """Return what the net was given for each record."""
    return [x.outputs["data"][0] for x in predict(inputs, *model, blobs=["data"], **settings)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [10, 20, 30]),
        ({"rgb": True}, [30, 20, 10]),
        ({"mean": 5, "scale": 2}, [10, 30, 50]),
        ({"rgb": True, "mean": [1, 2, 3], "scale": [1, 2, 3]}, [29, 36, 21]),
    ],
)
def test_preprocessing_of_a_deploy_net(desk, settings, expected):
    (data,) = seen(desk.picture(size=(5, 11)), desk.model(shape=(10, 3, 8, 8)), **settings)
    np.testing.assert_array_equal(data, np.broadcast_to(np.reshape(expected, (3, 1, 1)), (3, 8, 8)))


def test_a_mean_image_gives_the_size_before_the_crop(desk):
    mean = np.arange(192.0).reshape(3, 8, 8)
    np.save("mean.npy", mean)
    (data,) = seen(RGB, desk.model(shape=(1, 3, 4, 6)), mean="mean.npy")
    np.testing.assert_array_equal(data, (BGR - mean)[:, 2:6, 1:7])


def test_keep_size(desk):
    pictures = [desk.picture("a.png", size=(5, 11)), desk.picture("b.png", size=(3, 2))]
    shapes = [x.shape for x in seen(pictures, desk.model(), keep_size=True)]
    assert shapes == [(3, 5, 11), (3, 3, 2)]


@pytest.mark.parametrize(
    ("shape", "inputs", "expected"),
    [
        pytest.param((3, 8, 8), RGB, [BGR], id="channels-last"),
        pytest.param((3, 8, 8), BGR, [BGR], id="channels-first"),
        pytest.param((3, 8, 8), np.stack([RGB, RGB // 2]), [BGR, BGR // 2], id="batch"),
        pytest.param((3, 8, 8), [Image.fromarray(RGB).convert("RGBA")], [BGR], id="pillow"),
        pytest.param((1, 8, 8), RGB[..., [0, 0, 0]], [BGR[2:]], id="colour-for-a-grey-net"),
        pytest.param((1, 8, 8), BGR[0], [BGR[:1]], id="grey"),
        pytest.param((1, 8, 8), BGR, BGR[:, None], id="greys"),
        pytest.param((1, 8, 8), BGR.reshape(3, 64), BGR[:, None], id="flat-greys"),
        pytest.param((3,), RGB[0, 0], RGB[0, :1], id="row"),
        pytest.param((3,), RGB[0], RGB[0], id="rows"),
        pytest.param((3, 1, 1), RGB[0], RGB[0, :, :, None, None], id="rows-as-planes"),
        pytest.param((3,), {"data": RGB[0, :1]}, RGB[0, :1], id="whole-blob"),
    ],
)
def test_layouts_of_arrays(desk, shape, inputs, expected):
    np.testing.assert_array_equal(seen(inputs, desk.model(COPY, (1, *shape))), expected)


@pytest.mark.parametrize("resize", ["new_height: 8 new_width: 8", ""])
def test_a_training_net_gives_the_preprocessing_of_its_test_data(desk, resize):
    Image.fromarray(RGB).resize((13, 10)).save("photo.png")
    Path("list.txt").write_text("photo.png 0")
    _, weights = desk.model()
    Path("train.prototxt").write_text(f"""
        layer {{ name: "data" type: "ImageData" top: "data" top: "label"
          transform_param {{ crop_size: 5 scale: 0.5 mean_value: [1, 2, 3] }}
          image_data_param {{ source: "list.txt" batch_size: 2 {resize} }} }} {desk.colours}""")
    tested = netrun.Net("train.prototxt", netrun.TEST).forward(["data"])["data"]
    np.testing.assert_array_equal(seen("photo.png", ["train.prototxt", weights]), tested[:1])


def test_classes_as_a_table_json_and_csv(desk):
    desk.model()
    desk.picture("photos/b/=1.png", (3, 2, 1))
    desk.picture("photos/.hidden/0.png")
    Path("photos/notes.txt").write_text("no picture")
    line = f"predict {MODEL} photos --classes blue,green,=red --top 2"
    source = str(Path("photos/b/=1.png"))
    assert desk.run(line).stdout.splitlines() == [
        "source           label  name    score",
        f"{source}      2  =red   0.6652",
        "                     1  green  0.2447",
    ]
    (result,) = json.loads(desk.run(f"{line} --json").stdout)
    assert result["classes"][0] == {"label": 2, "name": "=red", "score": pytest.approx(0.665241)}
    rows = list(csv.DictReader(desk.run(f"{line} --csv").stdout.splitlines()))
    assert [(row["source"], row["name"]) for row in rows] == [(source, "'=red"), (source, "green")]


@pytest.mark.parametrize(
    "text",
    [
        "background\ncat\ndog\n",
        "\ufeffcat\r\n\r\ndog",
        'item { name: "n2" label: 2 display_name: "dog" }\nitem {\n name: "cat"\n label: 1\n}',
    ],
)
def test_boxes_are_in_the_pixels_of_the_picture(desk, text):
    Path("names.txt").write_bytes(text.encode())
    model, photo = desk.model(desk.detector), desk.picture(size=(40, 80))
    (found,) = predict(photo, *model, classes="names.txt", threshold=0.2)
    assert found.boxes == [(2, "dog", 0.75, 20, 10, 60, 30), (1, "cat", 0.25, 20, 10, 60, 30)]


def test_a_missing_name_is_not_taken_for_the_background(desk):
    with pytest.raises(NetrunError, match="there are 2 class names"):
        predict(desk.picture(), *desk.model(desk.detector), classes=["background", "cat"])


def test_boxes_allow_for_the_crop_and_are_drawn(desk):
    model, photo = desk.model(desk.detector), desk.picture(size=(320, 640))
    (found,) = predict(photo, *model, resize=(16, 16))
    assert found.boxes == [(2, "2", 0.75, 240, 120, 400, 200)]
    drawn = (np.asarray(found.annotated()) != (30, 20, 10)).any(axis=2)
    assert np.flatnonzero(drawn[160])[[0, -1]].tolist() == [240, 400]
    assert predict(photo, *model, threshold=0.8)[0].boxes == []


def test_a_softmax_over_planes_is_a_map_of_labels(desk):
    model = desk.model(COPY + 'layer { name: "p" type: "Softmax" bottom: "copy" top: "p" }')
    (found,) = predict(RGB, *model, scale=0.01, top=1)
    np.testing.assert_array_equal(found.label_map, BGR.argmax(0))
    assert found.classes[0].score == np.bincount(BGR.argmax(0).ravel()).max() / 64
    assert found.annotated().size == (224, 224)


def test_a_picture_is_saved_with_the_preprocessing_undone(desk):
    desk.model(COPY)
    Image.fromarray(RGB).save("photo.png")
    desk.run(f"predict {MODEL} photo.png --rgb --mean 1,2,3 --scale 1/255 --save out")
    np.testing.assert_array_equal(Image.open("out/photo.predicted.png"), RGB)
    assert np.load("out/photo.predicted.npz")["copy"].shape == (1, 3, 8, 8)


def test_saving_replaces_no_input_and_no_other_result(desk):
    desk.model()
    before = Path(desk.picture("1.png")).read_bytes()
    desk.run(f"predict {MODEL} 1.png {desk.picture('b/1.png')} --save .")
    assert Path("1.png").read_bytes() == before
    assert sorted(map(str, Path().glob("*.predicted.*"))) == [
        "1-2.predicted.png",
        "1.predicted.png",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{MODEL} foto.png", "did you mean `photo.png`?"),
        (f"{MODEL} notes.txt", "cannot read `notes.txt`: it is not an image"),
        (f"{MODEL} empty", "there are no pictures in `empty`"),
        (f"{MODEL} cut.npy", "cannot read `cut.npy`"),
        (f"{MODEL} wrong.npy", "is 5x7, but the net takes records of 3x8x8"),
        (f"{MODEL} photo.png --classes notes.txt", "but layer `prob` scores 3 classes"),
        (f"{MODEL} photo.png --classes blank.txt", "names no classes"),
        (f"{MODEL} photo.png --mean 1,2", "the mean has 2 channels"),
        (f"{MODEL} photo.png --mean gone.npy", "gone.npy"),
        (f"{MODEL} photo.png --scale 1/0", "is not finite"),
        (f"{MODEL} photo.png --resize 4", "too small for the crop"),
        (f"{MODEL} photo.png --blob scor", "did you mean `score`?"),
        (f"{MODEL} photo.png --save notes.txt", "cannot make the folder"),
        ("deploy.prototxt photo.png", "give its .caffemodel too"),
        ("weights.caffemodel photo.png", "Give the net"),
        ("photo.png", "there is no run"),
        (MODEL, "Give a picture"),
    ],
)
def test_mistakes_are_named(desk, arguments, message):
    desk.model(), desk.picture(), Path("empty").mkdir(), Path("blank.txt").touch()
    Path("notes.txt").write_text("a\nb")
    np.save("wrong.npy", np.zeros((5, 7)))
    Path("cut.npy").write_bytes(Path("wrong.npy").read_bytes()[:-9])
    is_usage = message.startswith("Give") or "--scale" in arguments
    assert message in desk.run(f"predict {arguments}", status=1 + is_usage).stderr


def test_a_missing_mean_file_is_not_passed_over(desk):
    _, weights = desk.model()
    Path("train.prototxt").write_text(f"""
        layer {{ name: "data" type: "Data" top: "data" data_param {{ source: "x" batch_size: 1 }}
          transform_param {{ crop_size: 8 mean_file: "gone" }} }} {desk.colours}""")
    with pytest.raises(NetrunError, match="cannot find the mean file"):
        predict(RGB, "train.prototxt", weights)
    np.testing.assert_array_equal(seen(RGB, ["train.prototxt", weights], mean=1), [BGR - 1.0])


def write_photos(random):
    for number in range(10):
        for name in ("cat", "dog"):
            Path("photos", name).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 256, (40 + number, 50, 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.jpg")
    return "photos"


def write_table(random):
    rows = (f"{a:.2f},{'cat' if a > b else 'dog'},{b:.2f}" for a, b in random.normal(size=(20, 2)))
    Path("rows.csv").write_text("\n".join(["length,label,weight", *rows]))
    return "rows.csv"


def write_arrays(random):
    images = random.integers(0, 256, (20, 9, 7, 3), np.uint8)
    np.savez("set.npz", x=images, y=["cat", "dog"] * 10)
    return "set.npz"


@pytest.mark.parametrize("write", [write_photos, write_table, write_arrays])
def test_a_run_predicts_as_it_tests(desk, write):
    Path("net.prototxt").write_text("""solver { base_lr: 1e-6 lr_policy: "fixed" max_iter: 1 }
        layer { name: "data" type: "Data" top: "data" top: "label" data_param { batch_size: 1 }
                transform_param { scale: 0.01 mean_value: 3 } }
        layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
                inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }""")
    data = write(np.random.default_rng(0))
    desk.run(f"train net.prototxt --data {data}")
    run = Path("runs/001-net")
    net = netrun.Net(run / "net.prototxt", netrun.TEST, weights=run / "weights.caffemodel")
    tested = net.forward(["ip"])["ip"][0]
    moved = shutil.move(data, f"moved-{data}")
    scores = np.array([x.outputs["ip"][0] for x in predict(moved, blobs=["ip"])])
    assert len(scores) == 20
    assert np.abs(scores - tested).max(axis=1).min() < 1e-5
    results = json.loads(desk.run(f"predict {moved} --json").stdout)
    names = [result["classes"][0]["name"] for result in results]
    assert names == [("cat", "dog")[label] for label in scores.argmax(axis=1)]
