"""What `progress()` tells the host."""

import pytest

import schedhost
from schedhost._progress import ProgressReporter


def reports(host):
    return [message["metrics"] for message in host.messages()]


def test_steps_become_one_message_a_second_and_one_at_the_end(host):
    reporter = ProgressReporter()
    for step in range(21):
        reporter.record(step / 8, step, 20)
    assert reports(host) == [
        {"progress": 0.0},
        {"progress": 0.4, "throughput": 8.0},
        {"progress": 0.8, "throughput": 8.0},
        {"progress": 1.0, "throughput": 8.0},
    ]


def test_a_resumed_job_is_not_credited_with_its_earlier_steps(host):
    reporter = ProgressReporter()
    reporter.record(0.0, 5000, None)
    reporter.record(0.5, 5001, None)
    reporter.flush()
    assert reports(host) == [{"throughput": 2.0}]


def test_throughput_forgets_the_distant_past_and_a_count_that_began_anew(host):
    reporter = ProgressReporter()
    for second in range(30):
        reporter.record(second, 100 * min(second, 10) + second, None)
    assert reports(host)[-1] == {"throughput": 1.0}
    reporter.record(30, 0, None)
    reporter.record(31, 3, None)
    assert reports(host)[-1] == {"throughput": 3.0}


def test_outside_schedhost_it_only_checks_its_arguments(capsys):
    schedhost.progress(1, 10)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(schedhost.Error, match="total is 0"):
        schedhost.progress(1, 0)
