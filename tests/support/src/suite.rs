//! Skips the test suites that need something which a fresh machine may lack.

use std::{env, fs::OpenOptions, io::Write, path::PathBuf};

/// Finds a system program, also in the `sbin` folders that an ordinary user's `PATH` leaves out.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin", "/usr/local/sbin"].map(PathBuf::from))
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_file())
}

/// Notes that `suite` cannot run without `missing`, for `cargo xtask test` to list.
///
/// # Panics
/// Panics if `SCHEDHOST_TEST_ALL=1`, which makes a skip a failure.
pub fn skip(suite: &str, missing: &str) {
    let line = format!("{suite}: needs {missing}\n");
    assert!(env::var_os("SCHEDHOST_TEST_ALL").is_none_or(|all| all != "1"), "{line}");
    eprint!("skipped {line}");
    if let Some(log) = env::var_os("SCHEDHOST_TEST_SKIPS") {
        let log = OpenOptions::new().create(true).append(true).open(log);
        log.and_then(|mut log| log.write_all(line.as_bytes())).expect("the skip log is writable");
    }
}

/// Returns from the calling test and records a skip, unless every named program is installed.
#[macro_export]
macro_rules! require {
    ($suite:expr, $($program:expr),+) => {
        for program in [$($program),+] {
            if $crate::suite::program(program).is_none() {
                return $crate::suite::skip($suite, program);
            }
        }
    };
}
