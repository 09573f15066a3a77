//! Fuzzes safetensors headers and the results that workers return.

use std::fs;

use schedhost_rounds::{
    Codec, Contribution, Error, ModelFiles, RoundOptions, WeightsFile, advance, average,
};
use schedhost_test_support::fuzz::{self, assert_sanitized};
use serde_json::Value;

use crate::fixtures::{TempFolder, f32s, single_tensor};

/// Builds a file with this header and as much data as the header claims. The data repeats the
/// header's own bytes.
fn file(header: &[u8]) -> Vec<u8> {
    let tensors = serde_json::from_slice::<serde_json::Map<_, _>>(header).unwrap_or_default();
    let ends = tensors.values().filter_map(|tensor: &Value| tensor["data_offsets"][1].as_u64());
    let data = header.iter().cycle().take(ends.max().unwrap_or(0).min(1 << 16) as usize);
    (header.len() as u64).to_le_bytes().iter().chain(header).chain(data).copied().collect()
}

fn is_accepted<T>(outcome: Result<T, Error>) -> bool {
    outcome.inspect_err(|error| assert_sanitized(&error.problem(), 1 << 16)).is_ok()
}

#[test]
fn fuzz_tensor_headers() {
    let sample = r#"{"__metadata__": {"module.tied": "module.w", "format": "pt"},
"module.w": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
"module._orig_mod.h": {"dtype": "BF16", "shape": [1], "data_offsets": [8, 10]},
"module.count": {"dtype": "I64", "shape": [], "data_offsets": [10, 18]},
"module.empty": {"dtype": "BOOL", "shape": [0, 3], "data_offsets": [18, 18]}}"#;
    let folder = TempFolder::new();
    let path = folder.new_path();
    let output = folder.new_path();
    let valid = WeightsFile::open(&folder.write(&file(sample.as_bytes()))).unwrap();
    fuzz::run(2000, &[sample], |header| {
        fs::write(&path, file(header)).unwrap();
        is_accepted(WeightsFile::open(&path).map(|mutated| {
            is_accepted(mutated.check_no_nan());
            is_accepted(mutated.check_matches(&valid));
            for other in [&mutated, &valid] {
                let inputs = [&mutated, other]
                    .map(|input| Contribution { checkpoint: input.clone(), weight: 1.0 });
                if is_accepted(average(&inputs, &output)) {
                    WeightsFile::open(&output).unwrap();
                }
            }
        }))
    });
}

/// Whatever a worker returns, the next model is finite or there is none.
#[test]
fn fuzz_results() {
    let folder = TempFolder::new();
    let model = |weights| ModelFiles {
        weights,
        residual: folder.new_path(),
        momentum: folder.new_path(),
        update: folder.new_path(),
    };
    let base = model(folder.write(&single_tensor(f32s(&[1.0, -2.0, 3e38, 0.0])).serialize()));
    let next = model(folder.new_path());
    let path = folder.new_path();
    let header = |dtype, length, bytes| {
        format!(
            r#"{{"w": {{"dtype": "{dtype}", "shape": [{length}], "data_offsets": [0, {bytes}]}}}}"#
        )
    };
    // Each sample is a header, followed by a line with the values of its data.
    let packed = header("U8", 8, 8)
        .replace(r#""w""#, r#""__metadata__": {"__encodings__": "p"}, "__differences__""#);
    let samples = [header("F32", 4, 16) + "\n1 2 3 4", packed + "\n0.5 1"];
    fuzz::run(1000, &samples, |input| {
        let text = String::from_utf8_lossy(input);
        let (header, values) = text.split_once('\n').unwrap_or_default();
        let values =
            values.split(' ').flat_map(|value| value.parse().unwrap_or(0_f32).to_le_bytes());
        let bytes = (header.len() as u64).to_le_bytes().into_iter().chain(header.bytes());
        fs::write(&path, bytes.chain(values).collect::<Vec<_>>()).unwrap();
        let Ok(result) = WeightsFile::open(&path) else { return false };
        let results = [Contribution { checkpoint: result, weight: u64::MAX as f64 }];
        for codec in [None, Some(Codec::Bf16), Some(Codec::Int8)] {
            fs::remove_file(&next.weights).ok();
            let rules = RoundOptions {
                codec,
                divergence: Some(Default::default()),
                ..RoundOptions::default()
            };
            let advanced = advance(&base, &results, &rules, &next, drop).and_then(|it| it.commit());
            if is_accepted(advanced) && next.weights.exists() {
                let values = crate::fixtures::Contents::load(&next.weights).tensors["w"].values();
                assert!(values.iter().all(|value| value.is_finite()), "{values:?}");
            }
        }
        true
    });
}
