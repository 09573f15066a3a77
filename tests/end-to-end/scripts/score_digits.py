"""Scores a saved digits model on the held-out images, with none of the example's own code."""

import sys

import numpy as np
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

model, digits = load_file(sys.argv[1]), load_digits()
held_out = np.random.default_rng(0).permutation(len(digits.target))[: len(digits.target) // 5]
hidden = np.maximum(digits.data[held_out] / 16 @ model["w1"] + model["b1"], 0)
print(np.mean((hidden @ model["w2"] + model["b2"]).argmax(axis=1) == digits.target[held_out]))
