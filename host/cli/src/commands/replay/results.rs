//! Where a replay's rows go. They collect in a file beside the results, so that a replay that
//! fails or is killed keeps both its own rows and the results of an earlier one.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use schedhost_compat::tgs::ResultsFile;

use crate::{
    args::replay::Replay,
    output::terminal::warn,
    output_file::{Kind, OutputFile},
};

pub struct Results {
    file: OutputFile,
    /// The rows so far. A stream gets them directly, and has no such file.
    partial: Option<PathBuf>,
}

impl Results {
    pub fn new(args: &Replay) -> Result<Self> {
        let name = args.trace.file_stem().unwrap_or_default().to_string_lossy();
        let usual = || format!("results/{name}_results.csv").into();
        let path = args.results.clone().unwrap_or_else(usual);
        let inputs = [("the trace", args.trace.as_path())];
        let claim = |path: &Path| OutputFile::new(path, Kind::ReplayResults, &inputs, args.force);
        let file = claim(&path)?;
        let partial = (!file.is_stream()).then(|| path.with_extension("partial.csv"));
        partial.as_deref().map(claim).transpose()?;
        Ok(Self { file, partial })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn begin(&self) -> Result<ResultsFile> {
        let path = self.partial.as_deref().unwrap_or(self.path());
        ResultsFile::create(path).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives the file that has this replay's rows.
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
