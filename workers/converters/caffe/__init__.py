"""Caffe: a prototxt with the layers, and a caffemodel with their weights."""
