//! Tests opening, validating, writing, splitting and combining weights files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use safetensors::Dtype;
use schedhost_rounds::{WeightsFile, average, combine, select};

use crate::fixtures::*;

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<WeightsFile>();
    shareable::<schedhost_rounds::Error>();
};

fn with_header(header: &str, data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()
}

fn with_tensor(dtype: &str, shape: &str, offsets: &str, data: usize) -> Vec<u8> {
    let entry = format!(r#""dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}"#);
    with_header(&format!(r#"{{"w":{{{entry}}}}}"#), data)
}

/// Builds a model with elements of every width, in lengths that would misalign a careless layout.
fn mixed() -> Contents {
    model([
        ("a", integers(Dtype::BOOL, &[1, 0, 1])),
        ("b", floats(Dtype::BF16, &[1.0])),
        ("c", f32s(&[2.0])),
        ("d", floats(Dtype::F64, &[3.0])),
        ("empty", f32s(&[]).with_shape(&[4, 0])),
    ])
}

#[test]
fn corrupt_files_are_refused_with_their_cause() {
    let folder = TempFolder::new();
    for (bytes, message) in [
        (vec![], "not a safetensors file"),
        (b"<html>not found</html>".to_vec(), "not a safetensors file"),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0".to_vec(), "pickle or zip"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20".to_vec(), "pickle or zip"),
        (b"\xff\xff\xff\xff\xff\xff\xff\xff{}".to_vec(), "over the limit of 32 MiB"),
        (b"\x80\x02\0\0\0\0\0\0{}".to_vec(), "truncated at 10 of at least 648 bytes"),
        (with_header("{]", 0), "header is invalid"),
        (with_header(r#"{"__metadata__":{"a":1}}"#, 0), "header is invalid"),
        (with_tensor("F32", "[2]", "[0,8]", 7), "truncated"),
        (with_tensor("F32", "[2]", "[0,8]", 11), "3 bytes after its last tensor"),
        (with_tensor("F32", "[3]", "[0,8]", 8), "header is invalid"),
        (with_tensor("F32", "[1]", "[4,8]", 8), "header is invalid"),
        (with_tensor("F32", "[4294967296,4294967296]", "[0,0]", 0), "header is invalid"),
        (with_tensor("F128", "[1]", "[0,16]", 16), "F128"),
        (with_tensor("F4", "[2]", "[0,1]", 1), r#""w" has the unsupported dtype F4"#),
    ] {
        let path = folder.write(&bytes);
        let error = WeightsFile::open(&path).unwrap_err();
        assert_contains(error.problem(), message);
        assert_eq!(error.to_string(), format!("{}: {}", path.display(), error.problem()));
    }
    assert_contains(WeightsFile::open(folder.path()).unwrap_err(), "not a regular file");
    assert_contains(WeightsFile::open(&folder.new_path()).unwrap_err(), "cannot read the file");
}

#[test]
fn a_header_length_that_looks_like_a_pickle_is_read() {
    let bytes = with_header(&format!("{:640}", "{}"), 0);
    assert_eq!(bytes[..2], [0x80, 2]);
    assert_eq!(WeightsFile::open(&TempFolder::new().write(&bytes)).unwrap().bytes(), 648);
}

#[test]
fn a_damaged_file_opens_only_if_the_library_reads_it() {
    let folder = TempFolder::new();
    let mut rng = Rng::with_seed(3);
    let intact = mixed().serialize();
    for len in 0..intact.len() {
        assert!(WeightsFile::open(&folder.write(&intact[..len])).is_err());
    }
    for _ in 0..1000 {
        let mut bytes = intact.clone();
        bytes[rng.usize(..intact.len())] = *rng.choice(b"\0\xff 0189,-\"[}").unwrap();
        let opened = WeightsFile::open(&folder.write(&bytes));
        assert_eq!(opened.is_ok(), safetensors::SafeTensors::deserialize(&bytes).is_ok());
    }
}

#[test]
fn initial_weights_may_hold_infinities_but_not_nan() {
    let folder = TempFolder::new();
    folder.weights_file(&single_tensor(integers(Dtype::I32, &[-1, -1]))).check_no_nan().unwrap();
    for dtype in FLOATS {
        let check = |value| {
            folder.weights_file(&single_tensor(floats(dtype, &[0.0, value]))).check_no_nan()
        };
        check(-INF).unwrap();
        assert_contains(check(f64::NAN).unwrap_err(), r#"tensor "w" holds NaN"#);
    }
}

#[test]
fn an_output_is_repeatable_and_may_replace_an_input() {
    let folder = TempFolder::new();
    let input =
        ('k'..='z').fold(mixed(), |contents, key| contents.with_metadata(&key.to_string(), "note"));
    let inputs = folder.contributions(&[(input.clone(), 1.0), (input.clone(), 2.0)]);
    let replaced = folder.path().join("file0");
    let fresh = folder.new_path();
    let usual = fs::metadata(&replaced).unwrap().permissions();
    average(&inputs, &replaced).unwrap();
    average(&inputs, &fresh).unwrap();
    assert_eq!(Contents::load(&replaced), input);
    assert_eq!(fs::read(&replaced).unwrap(), fs::read(&fresh).unwrap());
    assert_eq!(fs::metadata(&fresh).unwrap().permissions(), usual);
}

#[test]
fn a_failure_leaves_the_old_output() {
    let folder = TempFolder::new();
    let output = folder.write(b"old");
    average(&folder.contributions(&[(single_tensor(f32s(&[f64::NAN])), 1.0)]), &output)
        .unwrap_err();
    assert_eq!(fs::read(output).unwrap(), b"old");
}

#[test]
fn the_error_names_an_unwritable_output() {
    let folder = TempFolder::new();
    let parts = [folder.weights_file(&mixed())];
    let error = combine(&parts, &folder.new_path().join("model")).unwrap_err();
    assert_contains(&error, "file1/model: cannot write");
    assert!(!error.problem().contains("file1"), "{error}");
    assert_contains(combine(&parts, folder.path()).unwrap_err(), "not a regular file");
}

#[test]
fn selected_parts_combine_into_the_whole() {
    let folder = TempFolder::new();
    let whole = mixed()
        .with_metadata("format", "pt")
        .with_metadata("tied_a", "a")
        .with_metadata("tied_c", "c");
    let source = folder.weights_file(&whole);
    let paths = [&["c"][..], &["a", "b", "d", "empty"]].map(|names| {
        let path = folder.new_path();
        select(&source, &Vec::from_iter(names.iter().map(ToString::to_string)), &path).unwrap();
        path
    });
    let expected =
        model([("c", f32s(&[2.0]))]).with_metadata("format", "pt").with_metadata("tied_c", "c");
    assert_eq!(Contents::load(&paths[0]), expected);

    let [first, second] = paths.map(|path| WeightsFile::open(&path).unwrap());
    let third = folder.weights_file(&model([]).with_metadata("format", "np"));
    let output = folder.new_path();
    combine(&[first.clone(), second, third], &output).unwrap();
    assert_eq!(Contents::load(&output), whole);

    assert_contains(select(&source, &["x".into()], &output).unwrap_err(), r#""x" is missing"#);

    let newer = folder.weights_file(&model([("c", f32s(&[3.0]))]));
    combine(&[newer, first], &output).unwrap();
    assert_eq!(Contents::load(&output).tensors["c"], f32s(&[3.0]));
}

#[test]
fn a_tensor_beyond_four_gib_is_read() {
    let folder = TempFolder::new();
    let gap = 5u64 << 30;
    let last = f32s(&[1.5, -2.5]);
    let header = serde_json::json!({
        "gap": {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]},
        "w": {"dtype": "F32", "shape": [2], "data_offsets": [gap, gap + 8]},
    });
    let header = with_header(&header.to_string(), 0);
    let path = folder.write(&header);
    let output = folder.new_path();
    let start = header.len() as u64 + gap;
    File::options().write(true).open(&path).unwrap().write_all_at(&last.bytes, start).unwrap();

    let source = WeightsFile::open(&path).unwrap();
    assert_eq!(source.bytes(), start + 8);
    select(&source, &["w".into()], &output).unwrap();
    assert_eq!(Contents::load(&output), single_tensor(last));
}
