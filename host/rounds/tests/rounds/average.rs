//! Tests the accuracy of `average`, and which inputs it refuses.

use fastrand::Rng;
use safetensors::Dtype;

use crate::fixtures::*;

fn random(rng: &mut Rng, dtype: Dtype, len: usize) -> Array {
    let value = |_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-6..10));
    floats(dtype, &Vec::from_iter((0..len).map(value)))
}

#[test]
fn random_means_agree_with_f64() {
    let mut rng = Rng::with_seed(1);
    // The two long tensors end at, and just after, the end of a chunk.
    let lengths = [0, 1, 65_536, 65_537].into_iter().chain(2..40);
    for (len, dtype) in lengths.flat_map(|len| FLOATS.map(|dtype| (len, dtype))) {
        let inputs: Vec<_> = (0..rng.usize(2..if len > 100 { 4 } else { 9 }))
            .map(|_| (single_tensor(random(&mut rng, dtype, len)), 10f64.powf(rng.f64() * 6.0)))
            .collect();
        let mean = &weighted_average(&inputs).unwrap().tensors["w"];
        assert_eq!((mean.dtype, &mean.shape), (dtype, &vec![len]));

        let total: f64 = inputs.iter().map(|(_, weight)| weight).sum();
        let columns: Vec<_> = inputs
            .iter()
            .map(|(input, weight)| (input.tensors["w"].values(), weight / total))
            .collect();
        let sum_epsilon = limits(if dtype == Dtype::F64 { dtype } else { Dtype::F32 }).1;
        let subnormal = if dtype == Dtype::F16 { 2f64.powi(-25) } else { 0.0 };
        for (position, found) in mean.values().into_iter().enumerate() {
            let terms = columns.iter().map(|(values, share)| values[position] * share);
            let exact: f64 = terms.clone().sum();
            let size: f64 = terms.map(f64::abs).sum();
            let rounding = (exact.abs() * limits(dtype).1 / 2.0).max(subnormal);
            let tolerance = rounding + size * sum_epsilon * 2.0 * inputs.len() as f64;
            assert!((found - exact).abs() <= tolerance, "{dtype}: {found} is not {exact}");
        }
    }
}

#[test]
fn one_input_or_identical_inputs_come_back_bit_for_bit() {
    let mut rng = Rng::with_seed(2);
    for dtype in FLOATS {
        let max = limits(dtype).0;
        let edges = [0.0, -0.0, max, -max, INF, -INF, 6e-8, 1e-40, 5e-324];
        let input = model([("edges", floats(dtype, &edges)), ("w", random(&mut rng, dtype, 500))]);
        for copies in 1..=7 {
            let inputs = Vec::from_iter((0..copies).map(|_| (input.clone(), rng.f64() + 0.1)));
            assert_eq!(weighted_average(&inputs).unwrap(), input);
        }
    }
}

#[test]
fn large_values_and_large_weights_do_not_overflow() {
    for dtype in FLOATS {
        let max = limits(dtype).0;
        let a = single_tensor(floats(dtype, &[max, max, -max, 1.0]));
        let b = single_tensor(floats(dtype, &[max, -max, max, 2.0]));
        let mean = weighted_average(&[(a, f64::MAX), (b, f64::MAX)]).unwrap();
        assert_eq!(mean.tensors["w"].values(), [max, 0.0, 0.0, 1.5]);

        let [high, low] = [max, -max].map(|value| single_tensor(floats(dtype, &[value])));
        let mean = weighted_average(&[(high, 3.0), (low, 1.0)]).unwrap().tensors["w"].values()[0];
        assert!((mean / max - 0.5).abs() <= limits(dtype).1, "{dtype}: {mean}");
    }
}

#[test]
fn a_huge_input_without_weight_changes_nothing() {
    let input =
        |value, count| model([("w", f32s(&[value])), ("n", integers(Dtype::I64, &[count]))]);
    assert_eq!(
        weighted_average(&[(input(1e30, 9), 0.0), (input(0.1, 2), 1.0)]).unwrap(),
        input(0.1, 2)
    );
}

#[test]
fn counters_take_the_maximum_and_keep_their_layout() {
    use Dtype::*;
    for dtype in [I8, I16, I32, I64, U8, U16, U32, U64] {
        let half = 1i128 << (dtype.bitsize() - 1);
        let signed = matches!(dtype, I8 | I16 | I32 | I64);
        let counts = if signed { [-1, half - 1, half - 2] } else { [1, half + 1, half] };
        for shape in [&[][..], &[1]] {
            let inputs =
                counts.map(|count| single_tensor(integers(dtype, &[count]).with_shape(shape)));
            assert_eq!(even_average(inputs.clone()).unwrap(), inputs[1]);
        }
    }
}

#[test]
fn other_integers_and_booleans_must_be_equal() {
    let cases = [(Dtype::I64, &[1, 2][..], &[1, 3][..]), (Dtype::BOOL, &[0], &[1])];
    for (dtype, usual, odd) in cases {
        let [usual, odd] = [usual, odd].map(|values| single_tensor(integers(dtype, values)));
        assert_eq!(even_average([usual.clone(), usual.clone()]).unwrap(), usual);
        assert_contains(even_average([usual, odd]).unwrap_err(), r#"file1: tensor "w" differs"#);
    }
}

#[test]
fn only_an_infinity_that_all_inputs_have_is_accepted() {
    for dtype in FLOATS {
        let input = |values: [f64; 2]| single_tensor(floats(dtype, &values));
        assert_eq!(
            even_average([[-INF, 1.0], [-INF, 2.0]].map(input)).unwrap(),
            input([-INF, 1.5])
        );
        for (inputs, message) in [
            ([[0.0, 1.0], [INF, 1.0]], r#"file1: tensor "w" holds an unexpected infinity"#),
            ([[INF, 1.0], [0.0, 1.0]], r#"file0: tensor "w" holds an unexpected infinity"#),
            ([[INF, 1.0], [-INF, 1.0]], r#"file0: tensor "w" holds an unexpected infinity"#),
            ([[INF, 1.0], [INF, f64::NAN]], r#"file1: tensor "w" holds NaN"#),
        ] {
            assert_contains(even_average(inputs.map(input)).unwrap_err(), message);
        }
        let nan = input([f64::NAN, 0.0]);
        assert_contains(even_average([nan.clone()]).unwrap_err(), "holds NaN");
        assert_contains(
            weighted_average(&[(input([0.0; 2]), 1.0), (nan, 0.0)]).unwrap_err(),
            "holds NaN",
        );
    }
}

#[test]
fn bad_weights_are_refused() {
    let input = || single_tensor(f32s(&[1.0]));
    for weight in [-1.0, INF, f64::NAN] {
        let error = weighted_average(&[(input(), 1.0), (input(), weight)]).unwrap_err();
        assert_contains(error, &format!("file1: its weight in the average is {weight}"));
    }
    assert_contains(weighted_average(&[(input(), 0.0)]).unwrap_err(), "nothing to average");
    assert_contains(weighted_average(&[]).unwrap_err(), "nothing to average");
}

#[test]
fn a_different_model_is_refused() {
    let pair = || f32s(&[1.0, 2.0]);
    for (other, message) in [
        (model([("v", pair())]), r#"file1: tensor "w" is missing"#),
        (model([("w", pair()), ("x", pair())]), r#"file1: tensor "x" is not part of the model"#),
        (
            single_tensor(pair().with_shape(&[2, 1])),
            r#"file1: tensor "w" has shape [2, 1], not [2]"#,
        ),
        (
            single_tensor(floats(Dtype::F16, &[1.0, 2.0])),
            r#"file1: tensor "w" has dtype F16, not F32"#,
        ),
    ] {
        assert_contains(even_average([single_tensor(pair()), other]).unwrap_err(), message);
    }
}
