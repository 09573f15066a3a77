//! Moves long inline scripts into files, because Linux limits one argument to 128 KiB.

use std::path::Path;

/// A launcher may quote a command again or repeat it, so this stays well below the limit.
const MAX_INLINE_BYTES: usize = 16 << 10;
const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];

/// The script of a command such as `sh -c SCRIPT` or `python -c SCRIPT`.
pub struct ScriptFile<'a> {
    argv: &'a [String],
    position: usize,
    is_python: bool,
}

impl<'a> ScriptFile<'a> {
    /// Returns `None` unless the command has a script that is too long to stay inline.
    pub fn of(argv: &'a [String]) -> Option<Self> {
        let position = argv.iter().position(|word| word.len() > MAX_INLINE_BYTES)?;
        let (flag, earlier) = argv[..position].split_last()?;
        if !flag.starts_with('-') || flag.starts_with("--") || !flag.ends_with('c') {
            return None;
        }
        let mut programs = earlier.iter().filter_map(|word| Path::new(word).file_name()?.to_str());
        let program = programs.rfind(|name| SHELLS.contains(name) || name.starts_with("python"))?;
        Some(Self { argv, position, is_python: program.starts_with("python") })
    }

    /// Returns the file's name in the member's folder.
    pub(crate) fn name(&self) -> String {
        format!("script-{}", &blake3::hash(self.text().as_bytes()).to_hex()[..16])
    }

    pub(crate) fn text(&self) -> &str {
        &self.argv[self.position]
    }

    /// Returns the command, changed to read its script from the file. The path is relative to the
    /// project's folder, so that it is also valid in a container and on a gang's other machines.
    pub fn command(&self) -> Vec<String> {
        let name = self.name();
        let mut argv = self.argv.to_vec();
        argv[self.position] = if self.is_python {
            format!("exec(open('../{name}', encoding='utf-8').read())")
        } else {
            format!(". ../{name}")
        };
        argv
    }
}
