"""The layer types of Caffe's best-known forks, one family a file."""
