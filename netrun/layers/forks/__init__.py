"""The layer types that Caffe's best-known forks added."""
