//! Writes a file that the user has named. Every command that does so goes through here.
//!
//! Without `--force`, the only file that is replaced is our own earlier output of the same kind.
//! The new file takes its place in one step, so a failure leaves the old one whole.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use schedhost_compat::{arena, read_with_limit, tgs::ResultsFile};
use schedhost_rounds::WeightsFile;
use schedhost_sandbox::MAX_PLUGIN_BYTES;
use schedhost_sim::conformance::clouds::Recording;
use tempfile::NamedTempFile;

#[derive(Clone, Copy)]
pub enum OutputKind {
    Report,
    ReplayResults,
    Average,
    Plugin,
    Recording,
    ArenaResult,
}

/// A path that has been checked and may be written.
pub struct OutputFile {
    /// The path as the user gave it.
    path: PathBuf,
    kind: OutputKind,
    force: bool,
}

impl OutputFile {
    /// Checks that the path can be written. Call it before the work, so that none is wasted.
    /// Each of the command's `inputs` is paired with its name in error messages.
    pub fn new(
        path: &Path,
        kind: OutputKind,
        inputs: &[(&str, &Path)],
        force: bool,
    ) -> Result<Self> {
        let file = Self { path: path.to_owned(), kind, force };
        ensure!(!path.is_dir(), "{} is a folder; name a file", path.display());
        if let Some((input, _)) = inputs.iter().find(|(_, input)| is_same_file(input, path)) {
            ensure!(
                force,
                "writing {} would replace {input}; name another file, or add --force",
                path.display()
            );
        }
        file.check()?;
        if !file.is_stream() {
            let folder = path.parent().unwrap_or(path);
            if matches!(
                kind,
                OutputKind::Report | OutputKind::ReplayResults | OutputKind::ArenaResult
            ) {
                fs::create_dir_all(folder)
                    .with_context(|| format!("cannot create {}", folder.display()))?;
            }
            file.target()
                .and_then(|target| temporary_beside(&target))
                .with_context(|| file.write_error_context())?;
        }
        Ok(file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        if self.is_stream() {
            let stream = File::options().append(true).open(&self.path);
            return stream
                .and_then(|mut file| file.write_all(bytes))
                .with_context(|| self.write_error_context());
        }
        self.write_with(|target| {
            let write = || {
                let mut temporary = temporary_beside(target)?;
                if let Ok(old) = target.metadata() {
                    temporary.as_file().set_permissions(old.permissions())?;
                }
                temporary.write_all(bytes)?;
                temporary.as_file().sync_all()?;
                temporary.persist(target)?;
                io::Result::Ok(())
            };
            write().with_context(|| self.write_error_context())
        })
    }

    /// Lets `write` produce output that is too large for memory. `write` must itself replace the
    /// file atomically.
    pub fn write_with(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        // Something else may have taken the path while the command ran.
        self.check()?;
        write(&self.target().with_context(|| self.write_error_context())?)
    }

    /// Returns whether writing would replace existing content.
    pub fn has_content(&self) -> bool {
        !self.is_stream() && self.path.metadata().is_ok_and(|existing| existing.len() > 0)
    }

    /// Returns whether the path is a device or a pipe, which is written to and never replaced.
    pub fn is_stream(&self) -> bool {
        ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|name| self.path.starts_with(name))
            || self.path.metadata().is_ok_and(|existing| !existing.is_file())
    }

    fn check(&self) -> Result<()> {
        if self.has_content() && !self.force && !self.kind.is_own_output(&self.path) {
            bail!(
                "{} exists, and is not {} that schedhost wrote; move it, name another file, or \
                 add --force to replace it",
                self.path.display(),
                self.kind.description()
            );
        }
        Ok(())
    }

    /// Returns the file to replace. A symbolic link is followed, so that it stays a link.
    fn target(&self) -> io::Result<PathBuf> {
        match fs::read_link(&self.path) {
            Ok(_) if self.path.exists() => self.path.canonicalize(),
            Ok(missing) => Ok(self.path.with_file_name("").join(missing)),
            Err(_) => Ok(self.path.clone()),
        }
    }

    fn write_error_context(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

impl OutputKind {
    fn description(self) -> &'static str {
        match self {
            Self::Report => "a report",
            Self::ReplayResults => "a replay's results",
            Self::Average => "an average",
            Self::Plugin => "a plugin",
            Self::Recording => "a recording",
            Self::ArenaResult => "a pipeline step's result",
        }
    }

    /// Returns whether the file is our own output of this kind. An unreadable file is not.
    fn is_own_output(self, path: &Path) -> bool {
        let text = || {
            let bytes = read_with_limit(path, MAX_PLUGIN_BYTES).ok().flatten().unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        match self {
            Self::Report => {
                let start = start_of(path);
                let start = String::from_utf8_lossy(&start);
                start.starts_with("<!DOCTYPE html>") && start.contains(" · schedhost</title>")
            }
            Self::ReplayResults => ResultsFile::has_results_header(&start_of(path)),
            Self::Average => WeightsFile::open(path).is_ok_and(|model| model.has_average_mark()),
            Self::Plugin => {
                start_of(path).starts_with(b"\0asm") && text().contains("schedhost:plugin/")
            }
            Self::Recording => Recording::read(&text()).is_ok(),
            Self::ArenaResult => path.parent().is_some_and(arena::has_results),
        }
    }
}

fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(64 << 10).read_to_end(&mut start)).ok();
    start
}

/// Returns whether two paths name the same file, even one that does not exist yet.
fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => one.is_file() && identity(one) == identity(other),
        _ => path::absolute(one).ok() == path::absolute(other).ok(),
    }
}

/// Creates a temporary file in the target's folder. The file is opened here, and not by `tempfile`,
/// so that it gets the permissions of an ordinary file.
fn temporary_beside(target: &Path) -> io::Result<NamedTempFile> {
    let folder = path::absolute(target)?.with_file_name("");
    tempfile::Builder::new().prefix(".schedhost-").make_in(folder, |path| File::create_new(path))
}
