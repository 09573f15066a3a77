"""Trains a small neural network to read handwritten digits, on several workers at once.

Each worker runs this script on its own share of the data. After every round, schedhost replaces
each worker's weights with the average of them all.
"""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import schedhost

PIXELS, HIDDEN, CLASSES = 64, 128, 10
BATCH_SIZE = 32
LEARNING_RATE = 0.5

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]
Model = dict[str, Floats]


def make_model(rng: np.random.Generator) -> Model:
    """Two layers, with random weights scaled to the number of inputs."""
    return {
        "w1": rng.normal(0, (2 / PIXELS) ** 0.5, (PIXELS, HIDDEN)).astype(np.float32),
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": rng.normal(0, (1 / HIDDEN) ** 0.5, (HIDDEN, CLASSES)).astype(np.float32),
        "b2": np.zeros(CLASSES, np.float32),
    }


def forward(model: Model, images: Floats) -> tuple[Floats, Floats]:
    """The hidden layer, and the log of each digit's probability."""
    hidden = np.maximum(images @ model["w1"] + model["b1"], 0)
    scores = hidden @ model["w2"] + model["b2"]
    scores -= scores.max(axis=1, keepdims=True)  # So that exp() cannot overflow.
    return hidden, scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def train_step(model: Model, images: Floats, labels: Labels, learning_rate: float) -> float:
    """Takes one step of gradient descent, and returns the cross-entropy loss before it."""
    hidden, log_probabilities = forward(model, images)
    wanted = np.eye(CLASSES, dtype=np.float32)[labels]

    d_scores = (np.exp(log_probabilities) - wanted) / len(labels)
    d_hidden = (d_scores @ model["w2"].T) * (hidden > 0)
    model["w2"] -= learning_rate * hidden.T @ d_scores
    model["b2"] -= learning_rate * d_scores.sum(axis=0)
    model["w1"] -= learning_rate * images.T @ d_hidden
    model["b1"] -= learning_rate * d_hidden.sum(axis=0)

    return float(-(wanted * log_probabilities).sum() / len(labels))


def main() -> None:
    digits = load_digits()
    images = (digits.data / 16).astype(np.float32)
    labels = digits.target

    # The seed is fixed so that every worker holds out the same fifth of the 1,797 images.
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(labels)), [len(labels) // 5])
    model = make_model(rng)

    for rnd in schedhost.rounds(model):
        share = training[rnd.rank :: rnd.world_size]
        rng = np.random.default_rng(rnd.seed)
        losses = []
        for _ in rnd.steps():
            batch = rng.choice(share, BATCH_SIZE)
            learning_rate = LEARNING_RATE * (1 - rnd.progress)
            losses.append(train_step(model, images[batch], labels[batch], learning_rate))
        rnd.report(samples=len(losses) * BATCH_SIZE, loss=np.mean(losses))

    # The model now holds the final average.
    _, log_probabilities = forward(model, images[held_out])
    schedhost.report(accuracy=np.mean(log_probabilities.argmax(axis=1) == labels[held_out]))


if __name__ == "__main__":
    main()
