//! Finds the project paths and the options in pip's requirements files.

use std::path::{Path, PathBuf};

use super::files::{Read, read_text};
use crate::Error;

/// Files may include each other in a loop, or through links that make each path look new.
const MAX_FILES: usize = 100;
const ARCHIVES: [&str; 3] = [".whl", ".tar.gz", ".zip"];

/// A folder or an archive of the project that a package list installs.
#[derive(Clone, PartialEq)]
pub(crate) struct LocalPath {
    pub path: PathBuf,
    pub is_editable: bool,
}

#[derive(Clone, Default)]
pub(super) struct Requirements {
    /// The requirements files themselves, and the folders that `--find-links` names.
    pub inputs: Vec<PathBuf>,
    pub local_paths: Vec<LocalPath>,
    /// Whether the files choose an index, which overrides the one in the machine's settings.
    pub has_index: bool,
    /// Whether the files use syntax that uv rejects or misreads.
    pub needs_pip: bool,
    /// The options that uv ignores in a file, as its command line spells them.
    pub uv_options: Vec<String>,
}

impl Requirements {
    /// Reads `file`. The installer runs in `folder`, which is where local paths start.
    pub fn add_file(&mut self, file: &Path, folder: &Path, read: Read) -> Result<(), Error> {
        if self.inputs.len() >= MAX_FILES || self.inputs.iter().any(|known| known == file) {
            return Ok(());
        }
        self.inputs.push(file.to_owned());
        let text = read_text(file, read)?.unwrap_or_default();
        // uv takes an option's value on a continued line for a package's name.
        self.needs_pip |= text.lines().any(|line| {
            matches!(Vec::from_iter(line.split_whitespace())[..], [option, "\\"] if is_bare_option(option))
        });
        let text = text.replace("\\\r\n", "").replace("\\\n", "");
        text.lines().try_for_each(|line| self.add_line(line, file, folder, read))
    }

    /// Reads one line of `file`.
    pub fn add_line(
        &mut self,
        line: &str,
        file: &Path,
        folder: &Path,
        read: Read,
    ) -> Result<(), Error> {
        let line = line.replace('\t', " ");
        let line = line.split(" #").next().unwrap_or_default().trim();
        let option = |names: &[&str]| {
            let value = names.iter().find_map(|name| line.strip_prefix(name))?;
            Some(value.trim_start_matches([' ', '=']).trim_matches(['"', '\'']))
        };
        if let Some(included) = option(&["--requirement", "--constraint", "-r", "-c"]) {
            let included = included.strip_prefix("file:").unwrap_or(included);
            self.add_file(&file.with_file_name(included), folder, read)?;
        } else if let Some(target) = option(&["--editable", "-e"]) {
            match local_path(target) {
                Some(path) => self.add_local(folder.join(path), true),
                // uv installs only local folders in editable mode.
                None => self.needs_pip = true,
            }
        } else if let Some(links) = option(&["--find-links", "-f"]) {
            // pip looks beside the file and then in the folder that it runs in. uv does not.
            if let Some(path) = local_path(links) {
                let places = [file.with_file_name(path), folder.join(path)];
                self.needs_pip |= places[0] != places[1] && !path.starts_with("..");
                self.inputs.extend(places);
            }
        } else if option(&["--index-url", "-i"]).is_some() {
            self.has_index = true;
        } else if let Some(host) = option(&["--trusted-host"]) {
            self.uv_options.push(format!("--allow-insecure-host={host}"));
        } else if line == "--pre" {
            self.uv_options.push("--prerelease=allow".into());
        } else if !line.starts_with(['#', '-'])
            && let Some(path) = local_path(line)
            && (path.starts_with('.')
                || path.contains('/')
                || line.contains("file:")
                || ARCHIVES.iter().any(|ending| path.ends_with(ending)))
        {
            self.add_local(folder.join(path), false);
        }
        Ok(())
    }

    pub fn add_local(&mut self, path: PathBuf, is_editable: bool) {
        self.local_paths.push(LocalPath { path, is_editable });
    }
}

/// Returns the path in a requirement such as `./lib[gpu]`, `file:lib` or
/// `name @ ./lib ; python_version>"3"`.
pub(super) fn local_path(requirement: &str) -> Option<&str> {
    let target = match requirement.split_once('@') {
        Some((name, target)) if !name.contains(['/', ':']) => target,
        _ => requirement,
    };
    let target = target.split(" --").next()?.split(['[', ';', '#']).next()?.trim();
    let prefixes = ["file:///${PROJECT_ROOT}/", "file://${PROJECT_ROOT}/", "file:"];
    let path = prefixes.iter().find_map(|prefix| target.strip_prefix(prefix)).unwrap_or(target);
    (!path.is_empty() && !path.contains(':')).then_some(path)
}

fn is_bare_option(word: &str) -> bool {
    word.starts_with('-') && !word.contains('=')
}
