//! Writes a replay's results. The rows collect in a partial file beside the results, so that a
//! replay that fails or is killed keeps both its own rows and the results of an earlier one.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use schedhost_compat::tgs::ResultsFile;

use crate::{
    args::replay::Replay,
    output::terminal::warn,
    output_file::{OutputFile, OutputKind},
};

pub struct Results {
    file: OutputFile,
    /// The file with the rows so far. A stream gets the rows directly, and has no such file.
    partial: Option<PathBuf>,
}

impl Results {
    pub fn new(args: &Replay) -> Result<Self> {
        let name = args.trace.file_stem().unwrap_or_default().to_string_lossy();
        let default_path = || format!("results/{name}_results.csv").into();
        let path = args.results.clone().unwrap_or_else(default_path);
        let inputs = [("the trace", args.trace.as_path())];
        let output_file =
            |path: &Path| OutputFile::new(path, OutputKind::ReplayResults, &inputs, args.force);
        let file = output_file(&path)?;
        let partial = (!file.is_stream()).then(|| path.with_extension("partial.csv"));
        partial.as_deref().map(output_file).transpose()?;
        Ok(Self { file, partial })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn begin(&self) -> Result<ResultsFile> {
        let path = self.partial.as_deref().unwrap_or(self.path());
        ResultsFile::create(path).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Moves the rows into the results file, unless a failed replay would replace earlier results.
    /// Returns the file that has this replay's rows.
    pub fn finish(&self, has_succeeded: bool) -> Result<&Path> {
        let Some(partial) = &self.partial else { return Ok(self.path()) };
        if !has_succeeded && self.file.has_content() {
            let earlier = self.path().display();
            warn(format_args!("the replay did not succeed, so {earlier} is left as it was"));
            return Ok(partial);
        }
        let rows =
            fs::read(partial).with_context(|| format!("cannot read {}", partial.display()))?;
        self.file.write(&rows).with_context(|| format!("the rows are in {}", partial.display()))?;
        fs::remove_file(partial).ok();
        Ok(self.path())
    }
}
