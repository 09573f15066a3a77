//! Runs the formatters, the linters and the check of structure on all Rust and Python code.

use std::process::Command;

use anyhow::Result;

use crate::{
    plugins, structure,
    tools::{self, cargo},
};

const LINTERS: [&str; 3] = ["mypy==2.5.0", "numpy", "ruff==0.17.8"];

pub fn run() -> Result<()> {
    structure::check()?;
    for check in ["fmt --all --check", "clippy --workspace --all-targets --locked -- -D warnings"] {
        tools::run(&mut cargo(check))?;
        plugins::in_each_workspace(check)?.iter_mut().try_for_each(tools::run)?;
    }

    let linters = tools::venv("linters", &LINTERS)?.join("bin");
    let checks: [(_, &[_]); 3] =
        [("ruff", &["check"]), ("ruff", &["format", "--check"]), ("mypy", &[])];
    checks.into_iter().try_for_each(|(linter, arguments)| {
        tools::run(Command::new(linters.join(linter)).args(arguments).current_dir(tools::root()))
    })
}
