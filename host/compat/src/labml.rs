//! Reads labml_remote 0.1.1 projects, which have `.remote/configs.yaml` and an rsync exclude file.

mod configs;
mod nesting;
mod rsync;
mod server;

use std::{
    io,
    path::{Path, PathBuf},
};

use self::configs::Configs;
pub use self::server::Server;
use crate::file::read_with_limit;

/// The folder that makes its parent a labml_remote project.
pub const FOLDER: &str = ".remote";
pub const CONFIGS_FILE: &str = ".remote/configs.yaml";
/// The variables that labml_remote sets for every job.
pub const JOB_ENVIRONMENT: [(&str, &str); 1] = [("PYTHONPATH", ".:src")];

/// This limit is enough for a thousand servers.
const MAX_BYTES: u64 = 256 << 10;

/// The settings of a labml_remote project.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Project {
    /// The project's name, which defaults to the name of its folder.
    pub name: String,
    /// The servers in the order of the file, which is the order of node ranks. There may be none.
    pub servers: Vec<Server>,
    /// The paths that are not copied to servers, as lines of a `.gitignore`. The last line is
    /// always `.remote`, because that folder may hold passwords.
    pub exclude: Vec<String>,
}

/// Why a project cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", file.display())]
    Io { file: PathBuf, cause: io::Error },
    #[error("{} is over the limit of {} KiB; shorten it", .0.display(), MAX_BYTES >> 10)]
    TooLarge(PathBuf),
    #[error("{}:{line}: this is not UTF-8 text; save the file as UTF-8", file.display())]
    Encoding { file: PathBuf, line: usize },
    #[error("{}: {cause}; correct the file, or write a schedhost.toml", file.display())]
    Configs { file: PathBuf, cause: serde_norway::Error },
    #[error("{}:{line}: {problem}; simplify the file, or write a schedhost.toml", file.display())]
    TooComplex { file: PathBuf, line: usize, problem: String },
    #[error(
        "{}:{line}: the pattern has more than {} `**`; split it into simpler ones",
        file.display(),
        rsync::MAX_DOUBLE_STARS
    )]
    Pattern { file: PathBuf, line: usize },
}

/// Reads the project in `folder`. Returns `None` if the folder has no `.remote/configs.yaml`.
pub fn load(folder: &Path) -> Result<Option<Project>, Error> {
    let file = folder.join(CONFIGS_FILE);
    let Some(text) = read(&file)? else { return Ok(None) };
    if let Err((line, problem)) = nesting::check(&text) {
        return Err(Error::TooComplex { file, line, problem });
    }
    let configs = Configs::parse(&text).map_err(|cause| Error::Configs { file, cause })?;

    let file = folder.join(configs.exclude_file.as_deref().unwrap_or(".remote/exclude.txt"));
    let rules = read(&file)?.unwrap_or_default();
    let mut exclude = rsync::to_gitignore(&rules).map_err(|line| Error::Pattern { file, line })?;
    exclude.retain(|pattern| pattern != FOLDER);
    exclude.push(FOLDER.to_owned());

    let name = match configs.name.clone() {
        Some(name) => name,
        None => folder_name(folder)?,
    };
    Ok(Some(Project { name, servers: configs.into_servers(), exclude }))
}

fn folder_name(folder: &Path) -> Result<String, Error> {
    let path = folder.canonicalize().map_err(|cause| Error::Io { file: folder.into(), cause })?;
    Ok(path.file_name().unwrap_or_default().to_string_lossy().into_owned())
}

/// Reads the text of `file`, or returns `None` if the file does not exist.
fn read(file: &Path) -> Result<Option<String>, Error> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let bytes = match read_with_limit(file, MAX_BYTES) {
        Ok(bytes) => bytes.ok_or_else(|| Error::TooLarge(file.to_owned()))?,
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => return Ok(None),
        Err(cause) => return Err(Error::Io { file: file.to_owned(), cause }),
    };
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let valid_lines =
            text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER));
        return Err(Error::Encoding { file: file.to_owned(), line: valid_lines.count() + 1 });
    }
    Ok(Some(text.into_owned()))
}
