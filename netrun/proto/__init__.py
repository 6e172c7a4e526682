"""The message classes of `proto/caffe.proto`, which `proto/generate.py` writes."""
