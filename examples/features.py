"""python examples/features.py EXPORT speech.wav photo.jpg "a sentence to encode" """

import sys

import torch

import taskdata

path, *inputs = sys.argv[1:]
model, preprocess = taskdata.load_model(path), taskdata.load_preprocessor(path)

features = {}
with torch.no_grad():
    for mode, given in zip(("audio", "image", "text"), inputs, strict=True):
        features[mode] = model.extract_features(**preprocess(given, mode))["x"][0]
        print(mode, tuple(features[mode].shape))  # positions by width
