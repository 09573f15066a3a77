//! Tests results and updates that are sent as differences. The file's layout and two of the codecs
//! are implemented a second time here, so that the tests do not depend on the host's own code.

use half::bf16;
use safetensors::Dtype;
use schedhost_rounds::{Codec, Nesterov};

use crate::fixtures::*;
use crate::round::{Job, left_out};

const CODECS: [Codec; 2] = [Codec::Bf16, Codec::Int8];

fn compressed(codec: Codec, initial: &Contents) -> Job {
    let mut job = Job::new(initial);
    job.rules.codec = Some(codec);
    job
}

fn bytes(bytes: Vec<u8>) -> Array {
    Array { dtype: Dtype::U8, shape: vec![bytes.len()], bytes }
}

fn unchanged() -> Array {
    bytes(Vec::new())
}

/// Builds a difference file. The parts must be in the order in which the model's tensors are stored.
/// An empty one is unchanged, other bytes are packed, and anything else is whole.
fn differences<const N: usize>(parts: [Array; N]) -> Contents {
    let letter = |part: &Array| match part.dtype {
        Dtype::U8 if part.bytes.is_empty() => 'u',
        Dtype::U8 => 'p',
        _ => 'w',
    };
    let letters = String::from_iter(parts.iter().map(letter));
    let all = bytes(parts.into_iter().flat_map(|part| part.bytes).collect());
    model([("__differences__", all)]).with_metadata("__encodings__", &letters)
}

/// Returns the last update without its checksum, and the checksum.
fn update(job: &Job) -> (Contents, u32) {
    let mut update = Contents::load(&job.model.update);
    let entry = update.tensors.get_mut("__differences__").unwrap();
    let (parts, checksum) = entry.bytes.split_last_chunk().unwrap();
    let checksum = u32::from_le_bytes(*checksum);
    *entry = bytes(parts.to_vec());
    (update, checksum)
}

/// Packs the differences `levels` times `scale`. Both codecs represent them exactly if `scale` is a
/// power of two.
fn packed(codec: Codec, scale: f32, levels: &[i8]) -> Array {
    let half = |&level: &i8| bf16::from_f32(f32::from(level) * scale).to_le_bytes();
    let block = |levels: &[i8]| [&scale.to_le_bytes(), bytemuck::cast_slice(levels)].concat();
    bytes(match codec {
        Codec::Bf16 => levels.iter().flat_map(half).collect(),
        _ => levels.chunks(1024).flat_map(block).collect(),
    })
}

fn sparse(values: &[f32]) -> Array {
    let mut packed = Vec::new();
    Codec::Sparse.pack(values, &mut packed);
    bytes(packed)
}

fn unpacked(codec: Codec, array: &Array) -> Vec<f32> {
    let block = |block: &[u8]| {
        let (scale, levels) = block.split_first_chunk().unwrap();
        Vec::from_iter(
            levels.iter().map(|&level| f32::from(level as i8) * f32::from_le_bytes(*scale)),
        )
    };
    match codec {
        Codec::Bf16 => array
            .bytes
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| bf16::from_le_bytes(bytes).into())
            .collect(),
        _ => array.bytes.chunks(1028).flat_map(block).collect(),
    }
}

#[test]
fn a_worker_that_applies_the_updates_has_the_exact_weights_and_nothing_is_lost() {
    // This length covers more than one chunk, and leaves the last block partly filled.
    const LENGTH: usize = 66_000;
    let scale = 2_f32.powi(-12);
    for (codec, dtype) in CODECS.into_iter().flat_map(|codec| FLOATS.map(|dtype| (codec, dtype))) {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut current = floats(dtype, &[1.0; LENGTH]);
        let mut master = vec![1.0; LENGTH];
        let mut job = compressed(codec, &single_tensor(current.clone()));
        for _ in 0..2 {
            let mut random_levels = || Vec::from_iter((0..LENGTH).map(|_| rng.i8(..)));
            let a = random_levels();
            let b = random_levels();
            job.round(&[
                (differences([packed(codec, scale, &a)]), 1.0),
                (differences([packed(codec, scale, &b)]), 3.0),
            ]);
            for ((master, a), b) in master.iter_mut().zip(a).zip(b) {
                *master += (f64::from(a) + 3.0 * f64::from(b)) / 4.0 * f64::from(scale);
            }

            let (update, checksum) = update(&job);
            let moved = current
                .values()
                .into_iter()
                .zip(unpacked(codec, &update.tensors["__differences__"]));
            let moved = moved.map(|(current, difference)| match dtype {
                Dtype::F64 => current + f64::from(difference),
                _ => f64::from(current as f32 + difference),
            });
            current = floats(dtype, &Vec::from_iter(moved));
            assert!(job.weights() == single_tensor(current.clone()), "{codec:?} {dtype}");
            assert_eq!(checksum, crc32fast::hash(&current.bytes));
        }
        let residuals = job.residual().tensors["w"].values();
        assert!(
            residuals.iter().any(|residual| residual.abs() > 1e-5),
            "{codec:?} {dtype} lost nothing"
        );
        for ((current, residual), master) in current.values().iter().zip(residuals).zip(master) {
            assert!((current + residual - master).abs() < 1e-6, "{codec:?} {dtype}");
        }
    }
}

#[test]
fn a_difference_too_small_for_its_block_is_applied_in_a_later_round() {
    let mut job = compressed(Codec::Int8, &single_tensor(f32s(&[0.0, 0.0])));
    let result = |small| differences([packed(Codec::Int8, 1.0, &[127, small])]);
    let mut second = Vec::new();
    for _ in 0..5 {
        job.round(&[(result(0), 4.0), (result(1), 1.0)]);
        second.push(job.weights().tensors["w"].values()[1]);
    }
    assert_eq!(second, [0.0, 0.0, 1.0, 1.0, 1.0]);
}

#[test]
fn each_tensor_is_sent_back_in_the_most_exact_encoding_that_a_worker_used() {
    for codec in CODECS {
        let count = |n| integers(Dtype::I64, &[n]);
        let ids = integers(Dtype::U8, &[1, 2]);
        let initial = model([
            ("count", count(0)),
            ("ids", ids.clone()),
            ("masked", f32s(&[-INF, 0.0])),
            ("mixed", f32s(&[0.0])),
            ("variance", f32s(&[1.0, 1.0])),
        ]);
        let result = |count, mixed, variance| {
            differences([count, packed(codec, 1.0, &[0, 127]), mixed, variance, unchanged()])
        };
        let mut job = compressed(codec, &initial);
        job.even_round([
            result(count(5), packed(codec, 1.0, &[2]), f32s(&[1000.0, 0.5])),
            result(unchanged(), f32s(&[3.0]), unchanged()),
        ]);
        assert_eq!(update(&job).0, result(count(5), f32s(&[2.5]), f32s(&[500.5, 0.75])));
        let expected = model([
            ("count", count(5)),
            ("ids", ids),
            ("masked", f32s(&[-INF, 127.0])),
            ("mixed", f32s(&[2.5])),
            ("variance", f32s(&[500.5, 0.75])),
        ]);
        assert_eq!(job.weights(), expected);
        let bytes = Vec::from_iter(expected.tensors.into_values().flat_map(|array| array.bytes));
        assert_eq!(update(&job).1, crc32fast::hash(&bytes));
    }
}

#[test]
fn bad_differences_are_left_out() {
    for codec in CODECS {
        let input = |w| differences([unchanged(), w]);
        let initial = model([("ids", integers(Dtype::I32, &[1, 2])), ("w", f32s(&[0.0, 0.0]))]);
        let mut job = compressed(codec, &initial);
        let good = packed(codec, 1.0, &[127, 1]);
        let outcome = job.even_round([
            input(packed(codec, f32::NAN, &[1, 1])),
            input(packed(codec, f32::INFINITY, &[1, 1])),
            input(packed(codec, 1.0, &[1, 1, 1])),
            differences([good.clone()]),
            differences([good.clone(), good.clone()]),
            initial.clone(),
            input(good),
        ]);
        assert_eq!(left_out(&outcome), [0, 1, 2, 3, 4, 5]);
        let reasons = ["NaN", "infinity"].into_iter().chain(["do not fit"; 4]);
        for ((_, reason), expected) in outcome.left_out.iter().zip(reasons) {
            assert_contains(reason, expected);
        }
        assert_eq!(job.weights().tensors["w"], f32s(&[127.0, 1.0]));
    }
}

#[test]
fn workers_that_did_not_send_a_sparse_element_are_taken_to_agree_in_part() {
    let mut job = compressed(Codec::Sparse, &single_tensor(f32s(&[0.0; 4096])));
    let result = |own: f32| {
        let mut values = [0.0; 4096];
        values[7] = 1.0;
        values[4000] = own;
        differences([sparse(&values)])
    };
    job.even_round([1.0, 0.0, 0.0, 0.0].map(result));
    let weights = job.weights().tensors["w"].values();
    assert_eq!(weights[7], 1.0);
    assert!((weights[4000] - (1.0 + 3.0 * 0.6) / 4.0).abs() < 0.005, "{}", weights[4000]);
    assert_eq!(weights.iter().filter(|&&weight| weight != 0.0).count(), 2);
}

#[test]
fn an_update_has_the_same_size_for_any_number_of_workers() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut result = || {
        let values = Vec::from_iter((0..100_000).map(|_| rng.f32() - 0.5));
        (differences([sparse(&values)]), 1.0)
    };
    for workers in [1, 16] {
        let mut job = compressed(Codec::Sparse, &single_tensor(f32s(&vec![0.0; 100_000])));
        job.round(&Vec::from_iter((0..workers).map(|_| result())));
        assert!(job.model.update.metadata().unwrap().len() < 400_000 / 60);
    }
}

#[test]
fn no_difference_takes_a_weight_to_infinity() {
    for codec in CODECS {
        let max = limits(Dtype::F16).0;
        let mut job = compressed(codec, &single_tensor(floats(Dtype::F16, &[max, -max])));
        job.even_round([differences([packed(codec, 1e30, &[100, -1])])]);
        assert_eq!(job.weights(), single_tensor(floats(Dtype::F16, &[max, -max])));
    }
}

#[test]
fn the_outer_step_and_the_warning_of_equal_results_work_on_differences() {
    let mut job = compressed(Codec::Int8, &single_tensor(f32s(&[1.0])));
    job.rules.outer = Some(Nesterov { rate: 0.7, momentum: 0.9, buffers: [].into() });
    let result = |level| differences([packed(Codec::Int8, 0.05, &[level])]);
    for (levels, expected) in [([-1, -3], 0.867), ([-2, -2], 0.6773)] {
        assert_eq!(job.even_round(levels.map(result)).identical, levels[0] == levels[1]);
        assert!((job.weights().tensors["w"].values()[0] - expected).abs() < 1e-6);
    }
}
