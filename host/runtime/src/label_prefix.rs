//! Identifies the owner of a rented machine by its label, `schedhost-OWNER-FOLDER-...`.

use std::{env, fmt, fs, io::Write, str::FromStr};

use anyhow::{Context, Result, ensure};
use schedhost_core::LABEL_PREFIX;

use crate::user_folders::config_folder;

const VARIABLE: &str = "SCHEDHOST_OWNER";

/// An id that distinguishes one person's machines from a colleague's on the same account. It is
/// stored outside any state folder, so that the machines can be found when that folder is gone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LabelPrefix(String);

impl LabelPrefix {
    /// Returns this user's id, which is generated on first use.
    pub fn current() -> Result<Self> {
        if let Some(given) = env::var(VARIABLE).ok().filter(|given| !given.is_empty()) {
            return given.parse().context(VARIABLE);
        }
        let folder = config_folder().context("there is no home folder")?;
        let file = folder.join("owner");
        let read = || {
            if !file.exists() {
                fs::create_dir_all(&folder)?;
                let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
                writeln!(draft, "{:08x}", fastrand::u32(..))?;
                draft.as_file().sync_all()?;
                // If another command created the file first, that command's id is used.
                draft.persist_noclobber(&file).ok();
            }
            fs::read_to_string(&file)?.trim().parse()
        };
        read().with_context(|| {
            format!("cannot use {}; {VARIABLE} can be set instead", file.display())
        })
    }

    pub fn of_label(label: &str) -> Option<Self> {
        label.strip_prefix(LABEL_PREFIX)?.split_once('-')?.0.parse().ok()
    }

    /// Returns the start of the labels of one state folder's rentals. `folder` must distinguish
    /// that state folder from every other.
    pub fn project(&self, folder: &str) -> String {
        format!("{LABEL_PREFIX}{self}-{}", &blake3::hash(folder.as_bytes()).to_hex()[..8])
    }
}

impl FromStr for LabelPrefix {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
        ensure!(
            is_plain && (1..=16).contains(&text.len()),
            "an owner is 1 to 16 lower-case letters and digits, not {text:?}"
        );
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for LabelPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
