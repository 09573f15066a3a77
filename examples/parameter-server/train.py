"""Asynchronous training with a TensorFlow parameter server. TF_CONFIG says which task this is."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

import schedhost

v1 = tf.compat.v1
FEATURES, HIDDEN, CLASSES, BATCH = 16, 32, 4, 64
CHECKPOINTS = "ckpt"


def examples(rng: np.random.Generator, count: int) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """Random points, labelled by a rule that is the same for every task."""
    rule = np.random.default_rng(0).normal(size=(FEATURES, CLASSES))
    points = rng.normal(size=(count, FEATURES))
    return points, (points @ rule).argmax(axis=1)


class Model:
    def __init__(self) -> None:
        self.points = v1.placeholder(tf.float32, [None, FEATURES])
        self.labels = v1.placeholder(tf.int64, [None])
        self.step = v1.train.get_or_create_global_step()
        self.done = v1.get_variable("done", initializer=False, trainable=False)
        hidden = tf.nn.relu(self.points @ v1.get_variable("w1", [FEATURES, HIDDEN]))
        logits = hidden @ v1.get_variable("w2", [HIDDEN, CLASSES])
        self.loss = v1.losses.sparse_softmax_cross_entropy(self.labels, logits)
        self.accuracy = tf.reduce_mean(
            tf.cast(tf.equal(tf.argmax(logits, 1), self.labels), "float")
        )
        self.descend = v1.train.GradientDescentOptimizer(0.1).minimize(self.loss, self.step)
        self.unready = v1.report_uninitialized_variables()
        self.unready.mark_used()  # The evaluator has no use for it.

    def feed(self, rng: np.random.Generator, count: int) -> dict[Any, npt.NDArray[Any]]:
        return dict(zip((self.points, self.labels), examples(rng, count)))


def connect(cluster: Any, role: str, index: int) -> tuple[Any, Model]:
    """A session over the servers and this task alone, which no other task's loss can disturb."""
    tasks = {role: {index: cluster.task_address(role, index)}, "ps": cluster.job_tasks("ps")}
    cluster = tf.train.ClusterSpec(tasks)
    # Each session names the tasks itself, so a server can answer a worker that came after it.
    server = tf.distribute.Server({"unnamed": [cluster.task_address(role, index)]})
    config = v1.ConfigProto(cluster_def=cluster.as_cluster_def())
    config.experimental.share_session_state_in_clusterspec_propagation = True
    device = f"/job:{role}/task:{index}"
    with v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device=device)):
        model = Model()
    return v1.Session(server.target, config=config), model


def serve(cluster: Any, index: int) -> None:
    """Holds variables until the chief is done, so that it ends even while the host is away."""
    session, model = connect(cluster, "ps", index)
    while len(session.run(model.unready)) or not session.run(model.done):
        time.sleep(1)
    time.sleep(60)  # for the workers' last steps


def train(cluster: Any, role: str, index: int, options: argparse.Namespace) -> None:
    session, model = connect(cluster, role, index)
    # On this task's own device, so that the files need no shared disk.
    with tf.device(f"/job:{role}/task:{index}"):
        saver = v1.train.Saver(save_relative_paths=True)
    is_chief, rng = role == "chief", np.random.default_rng()
    if is_chief and (latest := tf.train.latest_checkpoint(CHECKPOINTS)):
        saver.restore(session, latest)
        print(f"resumed at step {session.run(model.step)}", flush=True)
    elif is_chief:
        session.run(v1.global_variables_initializer())
    while len(session.run(model.unready)):
        time.sleep(0.2)

    def save() -> None:
        saver.save(session, f"{CHECKPOINTS}/model", model.step, write_meta_graph=False)

    first = step = session.run(model.step)
    began = saved = time.monotonic()
    own_steps = 0
    while step < options.steps:
        session.run(model.descend, model.feed(rng, BATCH))
        step, own_steps = session.run(model.step), own_steps + 1
        if own_steps == 1:
            print(f"joined at step {step}", flush=True)
        if is_chief and time.monotonic() - saved > options.save_every:
            save()
            saved = time.monotonic()
        pace()
    print(f"took {own_steps} of {step} steps", flush=True)
    if is_chief:
        save()
        schedhost.report(steps_per_second=(step - first) / (time.monotonic() - began))
        session.run(model.done.assign(True))


def pace() -> None:
    """Stands for the time that a real model's step would take."""
    time.sleep(0.01)


def evaluate(options: argparse.Namespace) -> None:
    """Scores each checkpoint that schedhost mirrors here, until the last."""
    model = Model()
    saver, session = v1.train.Saver(), v1.Session()
    held_out = model.feed(np.random.default_rng(1), 2000)
    for path in tf.train.checkpoints_iterator(CHECKPOINTS):
        try:
            saver.restore(session, path)
        except (tf.errors.NotFoundError, ValueError):
            continue  # A newer one has taken its place.
        step, accuracy = session.run((model.step, model.accuracy), held_out)
        print(f"accuracy {accuracy:.3f} at step {step}", flush=True)
        schedhost.report(accuracy=accuracy, step=step)
        if step >= options.steps:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="of all tasks together")
    parser.add_argument("--save-every", type=float, default=5, help="seconds")
    options = parser.parse_args()

    v1.disable_eager_execution()
    config = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if config.task_type == "evaluator":
        evaluate(options)
    elif config.task_type == "ps":
        serve(config.cluster_spec(), config.task_id)
    else:
        train(config.cluster_spec(), config.task_type, config.task_id, options)


if __name__ == "__main__":
    main()
