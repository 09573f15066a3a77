//! Runs a command, and checks its exit code and its output.

use std::{
    fs::{self, File},
    process::{Child, Command},
};

use rustix::process::{Pid, Signal};
use schedhost_test_support::wait;
use serde_json::Value;
use tempfile::NamedTempFile;

/// A process whose output goes to files, so that it never waits for a reader.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let open = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        Self {
            child: command.stdout(open(&stdout)).stderr(open(&stderr)).spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    #[track_caller]
    pub fn await_stderr(&self, text: &str) {
        wait::until(&format!("stderr says {text:?}"), || self.stderr().contains(text));
    }

    /// Sends `signal` to the whole process group, as a terminal does.
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_suspended(&self) -> bool {
        fs::read_to_string(format!("/proc/{}/status", self.child.id()))
            .unwrap()
            .contains("State:\tT")
    }

    pub fn kill(mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let code = wait::for_value("the command ends", || self.child.try_wait().unwrap()).code();
        Outcome {
            code,
            bytes: fs::read(&self.stdout).unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            eprintln!("a command that was still running had said:\n{}", self.stderr());
            self.child.kill().and_then(|()| self.child.wait()).ok();
        }
    }
}

/// The exit code and the output of a command that has ended.
pub struct Outcome {
    pub code: Option<i32>,
    /// The raw bytes of stdout, which need not be UTF-8.
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "stdout:\n{:.4000}\nstderr:\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Asserts that stderr contains each of `texts`.
    #[track_caller]
    pub fn says(self, texts: &[&str]) -> Self {
        assert_contains(&self.stderr, texts);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in:\n{}", self.stdout))
    }

    pub fn jobs(&self) -> Vec<Value> {
        self.json()["jobs"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn job(&self) -> Value {
        let [job] = self.jobs().try_into().unwrap();
        job
    }
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
