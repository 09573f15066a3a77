//! Mutation fuzzing, with no nightly compiler and no build of its own.
//!
//! In the suite each target gets a fixed number of cases from a fixed seed. With
//! `SCHEDHOST_FUZZ_SECONDS` a target runs for that long from a new seed, or from the seed in
//! `SCHEDHOST_FUZZ_SEED`. A case fails if it hangs or panics. A target also panics to report that
//! its parser broke a guarantee.

mod mutate;

use std::{
    env, fs,
    io::{self, Write},
    panic::{self, AssertUnwindSafe},
    process,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::wait::TIMEOUT;

/// How many accepted inputs are kept to be mutated further.
const MAX_KEPT: usize = 200;

/// Calls `parse` with the `samples`, which it must accept, and then with `cases` mutations of them.
/// `parse` returns whether it accepted its input, and accepted inputs are mutated in turn.
///
/// # Panics
/// Panics if a case fails, and leaves that case's input in a file.
pub fn run(cases: u64, samples: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8]) -> bool) {
    let name = thread::current().name().unwrap_or("fuzz").replace("::", "-");
    let number = |variable| env::var(variable).ok().map(|text| text.parse().expect("a number"));
    let period = number("SCHEDHOST_FUZZ_SECONDS").map(Duration::from_secs);
    let seed = number("SCHEDHOST_FUZZ_SEED").unwrap_or(period.map_or(0, |_| fastrand::u64(..)));
    let report_failure = move |what: &str, input: &[u8]| {
        let file = env::temp_dir().join(format!("{name}-{seed}.input"));
        fs::write(&file, input).expect("the temporary folder is writable");
        format!("{name} {what} with seed {seed}, on the input in {}", file.display())
    };

    let (input_sender, input_receiver) = mpsc::channel::<Vec<u8>>();
    let report_hang = report_failure.clone();
    thread::spawn(move || {
        let mut latest = Vec::new();
        loop {
            match input_receiver.recv_timeout(TIMEOUT) {
                Ok(input) => latest = input,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        // Only an abort can end the hung thread. The test harness would capture and lose the output
        // of `eprintln`.
        writeln!(io::stderr(), "{}", report_hang("hangs", &latest)).ok();
        process::abort();
    });
    let mut slowest = Duration::ZERO;
    let mut run_case = |input: &[u8]| {
        input_sender.send(input.to_vec()).ok();
        let began = Instant::now();
        let accepted = panic::catch_unwind(AssertUnwindSafe(|| parse(input)));
        slowest = slowest.max(began.elapsed());
        accepted.unwrap_or_else(|_| panic!("{}", report_failure("fails", input)))
    };

    let samples: Vec<_> = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
    for sample in &samples {
        assert!(run_case(sample), "a sample is refused: {}", String::from_utf8_lossy(sample));
    }
    let mut rng = Rng::with_seed(seed);
    let began = Instant::now();
    let mut kept = samples.clone();
    let mut done = 0;
    let mut accepted = 0;
    while period.map_or(done < cases, |period| began.elapsed() < period) {
        let pool = if rng.bool() { &samples } else { &kept };
        let [mut input, donor] = [(); 2].map(|()| pool[rng.usize(..pool.len())].clone());
        for _ in 0..1 + rng.u32(..8).pow(2) / 12 {
            mutate::mutate(&mut input, &donor, &mut rng);
        }
        done += 1;
        if run_case(&input) {
            accepted += 1;
            if input.len() < 4096 {
                kept.push(input);
            }
            if kept.len() > MAX_KEPT {
                kept.swap_remove(rng.usize(..kept.len()));
            }
        }
    }
    assert!(accepted > 0, "every mutation was refused, so none got far");
    let name = thread::current().name().unwrap_or_default().to_owned();
    println!("{name}: seed {seed}, {done} cases, {accepted} accepted, the slowest {slowest:.0?}");
}

/// Asserts that text which is to be stored or shown is one line of at most `most` characters.
#[track_caller]
pub fn assert_sanitized(text: &str, most: usize) {
    assert!(text.chars().count() <= most, "over {most} characters: {text:.200?}");
    assert!(!text.contains(char::is_control), "a control character: {text:.200?}");
}
