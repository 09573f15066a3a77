//! Tests how a round advances a job's model, and which results it leaves out.

use safetensors::Dtype;
use schedhost_rounds::{ModelFiles, Nesterov, RoundOptions, RoundOutcome, advance};

use crate::fixtures::*;

const HALF_DTYPES: [Dtype; 2] = [Dtype::F16, Dtype::BF16];

pub struct Job {
    folder: TempFolder,
    pub model: ModelFiles,
    pub rules: RoundOptions,
}

impl Job {
    pub fn new(initial: &Contents) -> Self {
        let folder = TempFolder::new();
        let model =
            ModelFiles { weights: folder.write(&initial.serialize()), ..new_model_paths(&folder) };
        Self { folder, model, rules: RoundOptions::default() }
    }

    pub fn round(&mut self, results: &[(Contents, f64)]) -> RoundOutcome {
        let next = new_model_paths(&self.folder);
        let outcome =
            advance(&self.model, &self.folder.contributions(results), &self.rules, &next, drop)
                .unwrap()
                .commit()
                .unwrap();
        assert_eq!(outcome.averaged + outcome.left_out.len(), results.len());
        for (_, reason) in &outcome.left_out {
            assert!(!reason.contains(self.folder.path().to_str().unwrap()), "{reason}");
        }
        if outcome.averaged > 0 {
            self.model = next;
        }
        outcome
    }

    pub fn even_round<const N: usize>(&mut self, results: [Contents; N]) -> RoundOutcome {
        self.round(&results.map(|result| (result, 1.0)))
    }

    pub fn weights(&self) -> Contents {
        Contents::load(&self.model.weights)
    }

    pub fn residual(&self) -> Contents {
        Contents::load(&self.model.residual)
    }
}

pub fn new_model_paths(folder: &TempFolder) -> ModelFiles {
    ModelFiles {
        weights: folder.new_path(),
        residual: folder.new_path(),
        momentum: folder.new_path(),
        update: folder.new_path(),
    }
}

pub fn left_out(outcome: &RoundOutcome) -> Vec<usize> {
    outcome.left_out.iter().map(|(index, _)| *index).collect()
}

#[test]
fn bad_results_are_left_out_whole_and_the_rest_are_weighted() {
    // The fault lies in the last chunk of the last tensor, after much has been written.
    let result = |value, last| {
        let mut long = vec![value; 70_000];
        long.push(last);
        model([("a", f32s(&[value])), ("z", f32s(&long))])
    };
    let mut job = Job::new(&result(0.0, 0.0).with_metadata("tied", "a"));
    let outcome = job.round(&[
        (result(9.0, 9.0), 0.0),
        (result(1.0, 1.0), 30.0),
        (result(9.0, f64::NAN), 50.0),
        (single_tensor(f32s(&[9.0])), 5.0),
        (result(5.0, 5.0), 10.0),
        (result(INF, 9.0), 5.0),
        (result(9.0, 9.0), f64::NAN),
    ]);
    assert_eq!(left_out(&outcome), [0, 2, 3, 5, 6]);
    let reasons = ["no samples", r#""z" holds NaN"#, r#""a" is missing"#, "infinity", "is NaN"];
    for ((_, reason), expected) in outcome.left_out.iter().zip(reasons) {
        assert_contains(reason, expected);
    }
    assert!(job.weights() == result(2.0, 2.0).with_metadata("tied", "a"));
    assert!(!job.model.residual.exists());
}

#[test]
fn with_no_good_result_nothing_is_written() {
    let input = |value| single_tensor(floats(Dtype::F16, &[value]));
    let mut job = Job::new(&input(0.0));
    assert_eq!(job.round(&[]).averaged, 0);
    assert_eq!(job.even_round([f64::NAN, INF].map(input)).averaged, 0);
    assert_eq!(job.folder.count(), 3);
}

#[test]
fn infinities_of_the_base_may_stay_or_become_finite() {
    for dtype in FLOATS {
        let input = |values: [f64; 4]| single_tensor(floats(dtype, &values));
        let mut job = Job::new(&input([-INF, INF, INF, 0.0]));
        let outcome = job.even_round(
            [[-INF, 1.0, 1.0, 1.0], [INF, 1.0, 1.0, 1.0], [-INF, 3.0, INF, 2.0]].map(input),
        );
        assert_eq!(left_out(&outcome), [1]);
        let expected = input([-INF, 2.0, INF, 1.5]);
        assert_eq!(job.weights(), expected);
        job.even_round([expected.clone()]);
        assert_eq!(job.weights(), expected);
    }
}

#[test]
fn the_most_common_integers_win_then_the_base_then_the_earliest() {
    let input = |id| model([("ids", integers(Dtype::I32, &[7, id])), ("w", f32s(&[id as f64]))]);
    for (ids, losers, winner) in
        [([0, 1, 1], [0].as_slice(), 1), ([1, 0, 2], &[0, 2], 0), ([2, 1, 3], &[1, 2], 2)]
    {
        let mut job = Job::new(&input(0));
        let outcome = job.even_round(ids.map(input));
        assert_eq!(left_out(&outcome), losers);
        assert_contains(&outcome.left_out[0].1, r#"tensor "ids" differs"#);
        assert_eq!(job.weights(), input(winner));
    }
}

#[test]
fn diverged_results_neither_vote_nor_count() {
    let input = |id, value| {
        let ids = integers(Dtype::U8, &[id, id]);
        let count = integers(Dtype::I64, &[id]);
        model([("count", count), ("ids", ids), ("w", f32s(&[value]))])
    };
    let mut job = Job::new(&input(0, 0.0));
    let outcome = job.even_round([input(2, f64::NAN), input(2, f64::NAN), input(1, 4.0)]);
    assert_eq!(left_out(&outcome), [0, 1]);
    assert_eq!(job.weights(), input(1, 4.0));
}

#[test]
fn identical_results_are_noticed() {
    let input = |last, count| {
        let count = integers(Dtype::I64, &[count]);
        model([("a", f32s(&[1.0])), ("count", count), ("z", f32s(&[last]))])
    };
    let mut job = Job::new(&input(0.0, 0));
    assert!(job.even_round([input(1.0, 1), input(f64::NAN, 1), input(1.0, 2)]).identical);
    assert!(!job.even_round([input(1.0, 1), input(1.0, 1), input(2.0, 1)]).identical);
    assert!(!job.even_round([input(1.0, 1)]).identical);
}

#[test]
fn updates_below_one_ulp_add_up() {
    for dtype in HALF_DTYPES {
        let ulp = limits(dtype).1;
        let input = |value| model([("full", f32s(&[1.0])), ("w", floats(dtype, &[value]))]);
        let mut job = Job::new(&input(1.0));
        for round in 1..=16 {
            let current = job.weights().tensors["w"].values()[0];
            job.round(&[(input(current), 7.0), (input(current + ulp), 1.0)]);
            let master = 1.0 + f64::from(round) * ulp / 8.0;
            assert_eq!(job.weights(), input(master));
            let rounded = job.weights().tensors["w"].values()[0];
            assert_eq!(job.residual(), single_tensor(f32s(&[master - rounded])));
        }
        assert_eq!(job.weights(), input(1.0 + 2.0 * ulp));
    }
}

#[test]
fn one_worker_gets_its_own_bits_back_every_round() {
    for dtype in FLOATS {
        let mut job = Job::new(&single_tensor(floats(dtype, &[1.0; 3])));
        for value in [0.1, -7.3, 1e-7] {
            let result = single_tensor(floats(dtype, &[value, -0.0, limits(dtype).0]));
            job.round(&[(result.clone(), 37.0)]);
            assert_eq!(job.weights(), result);
        }
    }
}

#[test]
fn a_residual_never_rounds_a_weight_to_infinity() {
    for dtype in HALF_DTYPES {
        let (max, ulp) = limits(dtype);
        let input = single_tensor(floats(dtype, &[max, -max]));
        let mut job = Job::new(&input);
        job.model.residual =
            job.folder.write(&single_tensor(f32s(&[max * ulp, -max * ulp])).serialize());
        job.even_round([input.clone()]);
        assert_eq!(job.weights(), input);
        assert_eq!(job.residual(), single_tensor(f32s(&[0.0, 0.0])));
    }
}

#[test]
fn a_damaged_residual_is_an_error_and_is_not_blamed_on_a_result() {
    let input = single_tensor(floats(Dtype::BF16, &[1.0]));
    for (residual, message) in [(&[f64::NAN][..], "holds NaN"), (&[0.0, 0.0], "has shape [2]")] {
        let Job { folder, mut model, .. } = Job::new(&input);
        model.residual = folder.write(&single_tensor(f32s(residual)).serialize());
        let results = folder.contributions(&[(input.clone(), 1.0)]);
        assert_contains(
            advance(&model, &results, &RoundOptions::default(), &model, drop).err().unwrap(),
            message,
        );
        assert_eq!(folder.count(), 3);
    }
}

#[test]
fn the_outer_step_follows_nesterov_and_skips_buffers_and_masks() {
    for (dtype, tolerance) in [(Dtype::F64, 1e-12), (Dtype::F32, 1e-6), (Dtype::BF16, 2e-2)] {
        let model_with = |w: f64, variance: f64| {
            model([("w", floats(dtype, &[w, f64::NEG_INFINITY])), ("var", f32s(&[variance]))])
        };
        let mut job = Job::new(&model_with(1.0, 1.0));
        job.rules.outer =
            Some(Nesterov { rate: 0.7, momentum: 0.9, buffers: ["var".into()].into() });
        // Each round's mean lies 0.1 below its start. The diverged result must leave no trace.
        let mut w = 1.0;
        for expected in [0.867, 0.6773] {
            job.even_round([
                model_with(w - 0.05, 0.25),
                model_with(f64::NAN, 0.0),
                model_with(w - 0.15, 0.25),
            ]);
            let tensors = job.weights().tensors;
            let [stepped, mask] = tensors["w"].values()[..] else { panic!() };
            assert!((stepped - expected).abs() < tolerance, "{dtype:?}: {stepped}");
            assert_eq!((mask, tensors["var"].values()[0]), (f64::NEG_INFINITY, 0.25));
            w = stepped;
        }
    }
}
