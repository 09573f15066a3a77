//! Tests what each codec keeps of its values, and that no bytes can make it panic.

use schedhost_codec::Codec;

const CODECS: [Codec; 4] = [Codec::Bf16, Codec::Int8, Codec::Int2, Codec::Sparse];
/// These lie on both sides of every size at which a block's layout changes.
const LENGTHS: [usize; 15] = [0, 1, 2, 3, 5, 64, 255, 256, 257, 1023, 1025, 2049, 4095, 4096, 9001];

/// Returns values with a heavy tail, as the changes of real weights have.
fn changes(length: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| (rng.f32() - 0.5) * rng.f32().powi(3) * 1e-3).collect()
}

fn pack(codec: Codec, values: &[f32]) -> Vec<u8> {
    let mut packed = Vec::new();
    codec.pack(values, &mut packed);
    packed
}

/// Takes what the codec sends out of `residual`, and puts it in `sent`.
fn take(codec: Codec, residual: &mut [f32], sent: &mut [f32]) {
    let mut packed = Vec::new();
    codec.take(residual, &mut packed);
    codec.unpack(&packed, sent);
}

fn round_trip(codec: Codec, values: &[f32]) -> Vec<f32> {
    let mut unpacked = vec![f32::NAN; values.len()];
    codec.unpack(&pack(codec, values), &mut unpacked);
    unpacked
}

fn energy(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum()
}

#[test]
fn each_codec_has_its_size_and_leaves_an_error_smaller_than_the_values() {
    let expectations = [(2.0, 1e-5), (3.98, 1e-3), (15.87, 0.4), (63.0, 0.6)];
    for (codec, (ratio, error_share)) in CODECS.into_iter().zip(expectations) {
        assert!(4e6 / codec.packed_bytes(1_000_000) as f64 >= ratio - 0.05, "{codec:?}");
        for length in LENGTHS {
            let values = changes(length, length as u64);
            let errors = values.iter().zip(round_trip(codec, &values)).map(|(a, b)| a - b);
            let limit = error_share * energy(values.iter().copied());
            assert!(energy(errors) <= limit, "{codec:?} with {length} values");
        }
    }
}

#[test]
fn zeros_stay_zero_and_extreme_values_stay_finite() {
    for codec in CODECS {
        assert_eq!(round_trip(codec, &[0.0; 5000]), [0.0; 5000], "{codec:?}");
        for value in [Codec::MAX_VALUE, -Codec::MAX_VALUE, f32::MIN_POSITIVE, 1e-44] {
            let is_within = |it: &f32| it.abs() <= value.abs() * 1.01 && it * value.signum() >= 0.0;
            assert!(round_trip(codec, &[value; 5000]).iter().all(is_within), "{codec:?} {value}");
        }
    }
}

#[test]
fn sparse_keeps_the_largest_sixteenth_in_their_places_and_no_zeros() {
    let mut values = changes(4096, 1);
    let mut positions = Vec::from_iter(0..4096);
    fastrand::Rng::with_seed(2).shuffle(&mut positions);
    let mut expected = vec![0.0; 4096];
    for (&position, large) in positions[..256].iter().zip([1.0, -4.0, -1.0, 4.0].repeat(64)) {
        values[position] = large;
        expected[position] = large;
    }
    assert_eq!(round_trip(Codec::Sparse, &values), expected);

    let mut few = vec![0.0; 4096];
    few[0] = 2.0;
    few[4095] = -2.0;
    assert_eq!(round_trip(Codec::Sparse, &few), few);
}

#[test]
fn error_feedback_sends_every_value_in_the_end() {
    let step = changes(5000, 3);
    for codec in [Codec::Bf16, Codec::Int8, Codec::Int2] {
        let mut residual = vec![0.0; step.len()];
        let mut total = vec![0.0; step.len()];
        let mut sent = vec![0.0; step.len()];
        for _ in 0..100 {
            residual.iter_mut().zip(&step).for_each(|(residual, step)| *residual += step);
            take(codec, &mut residual, &mut sent);
            total.iter_mut().zip(&sent).for_each(|(total, sent)| *total += sent);
        }
        let errors = total.iter().zip(&step).map(|(total, step)| total / 100.0 - step);
        assert!(energy(errors) < 1e-3 * energy(step.iter().copied()), "{codec:?}");
    }
}

#[test]
fn sparse_gives_equal_values_their_turns() {
    let mut residual = vec![0.0; 4096];
    let mut was_sent = [false; 4096];
    let mut sent = [0.0; 4096];
    for _ in 0..16 {
        residual.iter_mut().for_each(|residual| *residual += 1.0);
        take(Codec::Sparse, &mut residual, &mut sent);
        was_sent.iter_mut().zip(sent).for_each(|(was_sent, sent)| *was_sent |= sent > 0.0);
    }
    assert_eq!(was_sent, [true; 4096]);
}

#[test]
fn chunks_can_be_packed_separately() {
    let values = changes(3 * Codec::CHUNK_ALIGNMENT + 700, 4);
    for codec in CODECS {
        let chunks = values.chunks(Codec::CHUNK_ALIGNMENT).flat_map(|chunk| pack(codec, chunk));
        assert_eq!(Vec::from_iter(chunks), pack(codec, &values), "{codec:?}");
    }
}

#[test]
fn any_bytes_of_the_right_length_overwrite_all_the_values() {
    const UNTOUCHED: f32 = 1.234_567_9;
    let mut rng = fastrand::Rng::with_seed(5);
    for (codec, length) in CODECS.into_iter().flat_map(|codec| LENGTHS.map(|it| (codec, it))) {
        for mask in [0, 0x11, 0x80, 0xff] {
            let bytes = codec.packed_bytes(length as u64);
            let packed = Vec::from_iter((0..bytes).map(|_| rng.u8(..) & mask));
            let mut values = vec![UNTOUCHED; length];
            codec.unpack(&packed, &mut values);
            assert!(!values.contains(&UNTOUCHED), "{codec:?} with {length} values");
        }
    }
}
