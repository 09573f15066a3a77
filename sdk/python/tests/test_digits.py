import numpy as np

from fake_host import EXAMPLES, run_job


def test_four_workers_learn_the_digits_from_different_data(tmp_path):
    script = EXAMPLES / "digits" / "train.py"
    hosts, model, history = run_job(tmp_path, [script], workers=4, rounds=20, steps=100)
    assert sorted(model) == ["b1", "b2", "w1", "w2"]
    assert not np.array_equal(history[0][0]["w1"], history[0][1]["w1"])
    [accuracy] = {host.receive("report")["metrics"]["accuracy"] for host in hosts}
    assert accuracy >= 0.95
