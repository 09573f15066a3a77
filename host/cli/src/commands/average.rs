//! `average` writes the weighted average of safetensors files.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schedhost_rounds::{Contribution, WeightsFile};

use crate::{
    output::terminal::say,
    output_file::{OutputFile, OutputKind},
};

pub fn average(files: &[PathBuf], weights: &[f64], output: &Path, force: bool) -> Result<()> {
    let given = weights.len();
    let needed = files.len();
    ensure!(
        given == 0 || given == needed,
        "--weights has {given} numbers for {needed} files; give one for each"
    );
    let named: Vec<_> = files.iter().map(|file| ("one of the inputs", file.as_path())).collect();
    let file = OutputFile::new(output, OutputKind::Average, &named, force)?;

    let weights = weights.iter().copied().chain(std::iter::repeat(1.0));
    let mut inputs = Vec::new();
    for (path, weight) in files.iter().zip(weights) {
        // The average takes its metadata from the inputs, so this marks it as ours.
        let checkpoint = WeightsFile::open(path)?.with_average_mark();
        inputs.push(Contribution { checkpoint, weight });
    }
    file.write_with(|path| Ok(schedhost_rounds::average(&inputs, path)?))?;
    say(format_args!("Wrote {}", output.display()));
    Ok(())
}
