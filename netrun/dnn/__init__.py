"""OpenCV 4's `cv2.dnn`, for Caffe models. It does not need OpenCV."""

from netrun.dnn.blobs import blobFromImage, blobFromImages, imagesFromBlob
from netrun.dnn.boxes import NMSBoxes, NMSBoxesBatched
from netrun.dnn.custom import registerLayer, unregisterLayer
from netrun.dnn.net import Layer, Net
from netrun.dnn.reading import readNet, readNetFromCaffe

__all__ = [
    "Layer",
    "NMSBoxes",
    "NMSBoxesBatched",
    "Net",
    "blobFromImage",
    "blobFromImages",
    "dnn_registerLayer",
    "dnn_unregisterLayer",
    "imagesFromBlob",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]

# OpenCV has them under these names, in `cv2` itself.
dnn_registerLayer, dnn_unregisterLayer = registerLayer, unregisterLayer

DNN_BACKEND_DEFAULT = 0
DNN_BACKEND_HALIDE = 1
DNN_BACKEND_INFERENCE_ENGINE = 2
DNN_BACKEND_OPENCV = 3
DNN_BACKEND_VKCOM = 4
DNN_BACKEND_CUDA = 5
DNN_BACKEND_WEBNN = 6
DNN_BACKEND_TIMVX = 7
DNN_BACKEND_CANN = 8

DNN_TARGET_CPU = 0
DNN_TARGET_OPENCL = 1
DNN_TARGET_OPENCL_FP16 = 2
DNN_TARGET_MYRIAD = 3
DNN_TARGET_VULKAN = 4
DNN_TARGET_FPGA = 5
DNN_TARGET_CUDA = 6
DNN_TARGET_CUDA_FP16 = 7
DNN_TARGET_HDDL = 8
DNN_TARGET_NPU = 9
DNN_TARGET_CPU_FP16 = 10

__all__ += [name for name in dir() if name.startswith("DNN_")]
