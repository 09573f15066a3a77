//! Describes a path that is left out of a snapshot, and tells the user how to have it sent.

use std::path::PathBuf;

const SECRET_RULE: &str = "built in: it holds ";
/// `run` names this many secret files, and counts the rest.
const MAX_SECRETS_NAMED: usize = 10;

/// The kinds of path that are never sent, whatever the ignore files say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserved {
    DataSet,
    StateFolder,
    Workdir,
    LabmlFolder,
}

impl Reserved {
    const ALL: [Self; 4] = [Self::DataSet, Self::StateFolder, Self::Workdir, Self::LabmlFolder];

    pub(super) fn rule(self) -> &'static str {
        match self {
            Self::DataSet => "a data set",
            Self::StateFolder => "the state folder",
            Self::Workdir => "a machine's `workdir`",
            Self::LabmlFolder => "labml's settings folder",
        }
    }
}

/// A path that is left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excluded {
    /// The path, relative to the project.
    pub path: PathBuf,
    /// The rule that excludes the path, such as `.gitignore:3: /data` or `built in: .git`.
    pub rule: String,
}

impl Excluded {
    /// Excludes a file that contains a secret, which `what` describes, as in "a private key".
    pub(crate) fn secret(path: PathBuf, what: &str) -> Self {
        Self { path, rule: format!("{SECRET_RULE}{what}") }
    }

    /// Returns whether the path is one of those in `IgnoreRules::exclude`, which nothing overrides.
    pub fn is_data_or_state(&self) -> bool {
        Reserved::ALL.iter().any(|kind| self.rule == kind.rule())
    }

    /// Returns what the user must do to have the path sent.
    pub fn remedy(&self) -> String {
        if self.is_data_or_state() {
            return "declare it in this job's `data`".into();
        }
        let origin = self.rule.split(": ").next().unwrap_or_default();
        if origin.contains(".schedhostignore:") {
            return "remove that line".into();
        }
        let mut pattern = String::new();
        for character in self.path.to_string_lossy().chars() {
            if "\\*?[".contains(character) {
                pattern.push('\\');
            }
            pattern.push(character);
        }
        format!("add the line `!{pattern}` to .schedhostignore")
    }

    /// Returns a warning for each secret file. Paths that the user's own rules ignore need none.
    pub(crate) fn warnings(all: &[Self]) -> Vec<String> {
        let mut secrets =
            all.iter().filter_map(|file| Some((file, file.rule.strip_prefix(SECRET_RULE)?)));
        let warning = |(file, what): (&Self, &str)| {
            let remedy = file.remedy();
            format!("{:?} is left out, because it holds {what}; to send it, {remedy}", file.path)
        };
        let mut warnings: Vec<_> = secrets.by_ref().take(MAX_SECRETS_NAMED).map(warning).collect();
        if let more @ 1.. = secrets.count() {
            warnings
                .push(format!("{more} more files with keys are left out; `--dry-run` lists them"));
        }
        warnings
    }
}
