"""Readers and writers of the files that Caffe users have."""
