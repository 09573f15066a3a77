//! Tests which results the divergence check leaves out.

use schedhost_rounds::{DivergenceCheck, RoundOutcome};

use crate::fixtures::*;
use crate::round::{Job, left_out};

/// Runs one round of a model with a weight, a bias that is zero, a running variance and a mask.
fn round(start: f64, results: &[[f64; 3]], steps: &[u64]) -> RoundOutcome {
    let model_with = |[weight, bias, variance]: [f64; 3]| {
        let mask = f32s(&[-1e9, -INF]);
        model([
            ("w", f32s(&[weight])),
            ("b", f32s(&[bias])),
            ("var", f32s(&[variance])),
            ("mask", mask),
        ])
    };
    let mut job = Job::new(&model_with([start, 0.0, 1.0]));
    let buffers = ["var".into()].into();
    job.rules.divergence =
        Some(DivergenceCheck { steps: steps.into(), buffers, ..DivergenceCheck::default() });
    job.round(&Vec::from_iter(results.iter().map(|&result| (model_with(result), 1.0))))
}

fn diverged_indices(start: f64, weights: &[f64], steps: &[u64]) -> Vec<usize> {
    let results = Vec::from_iter(weights.iter().map(|&weight| [weight, 0.0, 1.0]));
    left_out(&round(start, &results, steps))
}

#[test]
fn diverged_results_are_left_out_however_many_there_are() {
    for (weights, diverged) in [
        (&[1.01, 0.99, 1.02, 3.0][..], &[3][..]),
        (&[1.1, 1e3, 0.9, -1e30], &[1, 3]),
        (&[5e3, 5e3, 5e3, 1.1], &[0, 1, 2]),
        (&[100.0, 1.1], &[0]),
        (&[1.0, 5e3], &[1]),
        (&[f64::NAN, 1.1, 1e3], &[0, 2]),
        (&[1e5, 1e5], &[0, 1]),
    ] {
        assert_eq!(diverged_indices(1.0, weights, &[]), diverged, "{weights:?}");
    }
}

#[test]
fn valid_results_may_differ_widely() {
    for (start, weights) in [
        (1.0, &[1.1, 1.1, 1.1, 3.0][..]),
        // The other workers have fitted their data already.
        (1.0, &[1.000001, 1.000001, 1.000001, 1.3]),
        (0.0, &[0.001, 5.0]),
        (0.0, &[0.01, -0.02, 3.0]),
        (-0.005, &[0.01, -0.02, 3.0]),
        (0.0, &[0.0, 0.0, 100.0]),
        (0.0, &[-3.0, 0.001, 0.001, 3.0]),
        (0.0, &[0.001, 50.0, 50.0, 50.0]),
    ] {
        assert_eq!(diverged_indices(start, weights, &[]), [0; 0], "{weights:?}");
    }
}

#[test]
fn more_steps_allow_a_larger_change_and_fewer_do_not_demand_a_smaller() {
    let weights = [1.1, 1.1, 101.0];
    assert_eq!(diverged_indices(1.0, &weights, &[10, 10, 10]), [2]);
    assert_eq!(diverged_indices(1.0, &weights, &[10, 10, 1000]), [0; 0]);
    assert_eq!(diverged_indices(1.0, &[1.1, 1.1, 2.0], &[1000, 1000, 1]), [0; 0]);
}

#[test]
fn a_bias_is_judged_by_the_weights_and_a_variance_leniently() {
    let normal = [1.0001, 0.0001, 1.1];
    assert_eq!(left_out(&round(1.0, &[normal, normal, [1.0001, 0.1, 1e4]], &[])), [0; 0]);
    for (diverged, name) in [([1.0001, 10.0, 1.1], "\"b\""), ([1.0001, 0.0001, 1e9], "\"var\"")] {
        let outcome = round(1.0, &[normal, normal, diverged], &[]);
        assert_eq!(left_out(&outcome), [2]);
        assert_contains(&outcome.left_out[0].1, name);
    }
}
