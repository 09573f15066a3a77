use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schedhost_rounds::{Checkpoint, Contribution};

use crate::output::terminal::say;

pub fn average(files: &[PathBuf], weights: &[f64], output: &Path) -> Result<()> {
    let (given, needed) = (weights.len(), files.len());
    ensure!(
        given == 0 || given == needed,
        "--weights has {given} numbers for {needed} files; give one for each"
    );
    let weights = weights.iter().copied().chain(std::iter::repeat(1.0));
    let inputs = files
        .iter()
        .zip(weights)
        .map(|(file, weight)| Ok(Contribution { checkpoint: Checkpoint::open(file)?, weight }));
    schedhost_rounds::average(&inputs.collect::<Result<Vec<_>>>()?, output)?;
    say(format_args!("Wrote {}", output.display()));
    Ok(())
}
