"""What Caffe's forks added to its files: whose a name is, and which fields can be left unread."""

import logging
from collections.abc import Iterator

from google.protobuf.message import Message

from netrun.formats.diagnostics import Place
from netrun.proto.caffe_pb2 import (
    DetectionOutputParameter,
    LayerParameter,
    NetParameter,
    SolverParameter,
)

log = logging.getLogger("netrun")

# Layer types, fields and enum values. A block such as `reorg_param` goes by its type's name.
_ADDITIONS = {
    "SSD (weiliu89/caffe)": """AnnotatedData MultiBoxLoss DetectionEvaluate VideoData resize_param
        emit_constraint distort_param expand_param noise_param eval_type ap_version
        show_per_class_result save_output_param visualize save_file""",
    "R-FCN (daijifeng001/caffe-rfcn)": """SmoothL1LossOHEM BoxAnnotatorOHEM SoftmaxWithLossOHEM
        PRE_FIXED pre_fixed_normalizer""",
    "SegNet (alexgkendall/caffe-segnet)": "DenseImageData class_weighting weight_by_label_freqs",
    "DeepLab or PSPNet (hszhao/PSPNet)": """ImageSegData SegAccuracy DenseCRF MatRead MatWrite
        label_type scale_factors""",
    "MobileNet-YOLO (eric612/MobileNet-YOLO)": """Yolov3 Yolov3DetectionOutput YoloDetectionOutput
        YoloSeg Reorg RegionLoss AssistedExcitation LaneData SegmentationEvaluate""",
    "LRCN (LisaAnne/lisa-caffe-public)": "flow min_height min_width coeff_blob",
    "HED (s9xie/hed)": "ImageLabelmapData",
    "waifu2x (lltcggie/waifu2x-caffe)": "CropCenter",
    "OpenPose's training code": "CPMData cpm_transform_param",
    "NVIDIA's Caffe (NVIDIA/caffe)": """store_blobs_in_old_format default_forward_type
        default_backward_type default_forward_math default_backward_math scale_bias""",
}


def _key(name: str) -> str:
    return name.removesuffix("_param").replace("_", "").casefold()


_FORKS = {_key(name): fork for fork, names in _ADDITIONS.items() for name in names.split()}
_SOLVER_FIELDS = ("eval_type", "ap_version", "show_per_class_result", "store_blobs_in_old_format")


def likely_fork(name: str) -> str | None:
    """Return the best-known fork that has this layer type, field or enum value."""
    return _FORKS.get(_key(name))


def note_unread_fields(message: Message, place: Place) -> None:
    """Log each kind of field in a file that netrun accepts and does not act on."""
    first_uses: dict[str, Place] = {}
    for field in _unread_fields(message, place):
        first_uses.setdefault(str(field.steps[-1]), field)
    for name, field in first_uses.items():
        where = f"{span.source.name}:{span.line}: " if (span := field.span()) else ""
        fork = likely_fork(name)
        log.warning("%signoring `%s`, which is from %s and changes no result", where, name, fork)


def refuse_unsupported_values(layer: LayerParameter, place: Place) -> None:
    if layer.transform_param.flow:
        raise place.at("transform_param", "flow").error(
            f"layer `{layer.name}` has `flow: true`, which netrun lacks",
            help=f"it is from {likely_fork('flow')}, where mirroring also negates the flow",
        )


def _unread_fields(message: Message, place: Place) -> Iterator[Place]:
    if isinstance(message, SolverParameter):
        yield from (place.at(name) for name in _SOLVER_FIELDS if message.HasField(name))
        for name in ("net_param", "train_net_param"):
            if message.HasField(name):
                yield from _unread_fields(getattr(message, name), place.at(name))
        for number, net in enumerate(message.test_net_param):
            yield from _unread_fields(net, place.at("test_net_param", number))
    elif isinstance(message, NetParameter):
        yield from _unread_fields(message.solver, place.at("solver"))
        for name in ("layer", "layers"):
            for number, layer in enumerate(getattr(message, name)):
                if layer.transform_param.HasField("flow") and not layer.transform_param.flow:
                    yield place.at(name, number, "transform_param", "flow")
        for number, layer in enumerate(message.layer):
            at = place.at("layer", number, "detection_output_param")
            yield from map(at.at, _side_effects(layer.detection_output_param))


def _side_effects(output: DetectionOutputParameter) -> list[str]:
    """Name the fields that ask a DetectionOutput for files or a window."""
    asked = {
        "save_output_param": output.save_output_param.output_directory,
        "visualize": output.visualize,
        "save_file": output.save_file,
    }
    return [name for name in asked if asked[name]]
