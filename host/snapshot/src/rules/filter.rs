//! Applies ignore files and patterns to the paths of a project, folder by folder.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use bytesize::ByteSize;
use ignore::{
    Match,
    gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path},
};

use super::Reserved;
use crate::{
    error::{Context, Error},
    link,
};

/// The size limit for one ignore file.
const MAX_IGNORE_FILE_BYTES: u64 = 4 << 20;

/// The precedence of a layer of patterns, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Git,
    Patterns,
    /// The built-in rules for `.git` and `.schedhost`. They outrank git's files, because a broad
    /// `!*/` or `!.*` there is not meant to include the repository itself.
    BuiltIn,
    Schedhost,
}

/// One list of patterns, relative to `folder`.
struct Layer {
    precedence: Precedence,
    folder: PathBuf,
    patterns: Gitignore,
}

impl Layer {
    /// Returns the last line that matches `path`, in the form that the user sees, with its origin.
    fn find_match(&self, path: &Path, is_dir: bool) -> Match<&Path> {
        let Ok(path) = path.strip_prefix(&self.folder) else { return Match::None };
        self.patterns.matched(path, is_dir).map(|glob| glob.from().unwrap_or(&self.folder))
    }
}

/// The rules in force in one folder. Every path that is passed to its methods must be absolute.
#[derive(Clone)]
pub struct Filter {
    project: Rc<Path>,
    exclude: Rc<[(PathBuf, Reserved)]>,
    tracked: Rc<BTreeSet<PathBuf>>,
    /// The git rule that ignores this folder, if it is entered only for the tracked files in it.
    ignored_by: Option<String>,
    /// The layers, ordered from the weakest to the strongest.
    layers: Vec<Rc<Layer>>,
}

impl Filter {
    /// Builds a filter that has read no ignore file inside `project` yet. The arguments are the
    /// fields of [`IgnoreRules`](super::IgnoreRules) with the same names.
    pub(super) fn new(
        project: &Path,
        exclude: &[(PathBuf, Reserved)],
        tracked: &BTreeSet<PathBuf>,
        patterns: &[String],
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let exclude = exclude.iter().filter_map(|(path, kind)| Some((link::confine(path)?, *kind)));
        let exclude = exclude.map(|(path, kind)| (project.join(path), kind)).collect();
        let tracked = Rc::new(tracked.iter().map(|path| project.join(path)).collect());
        let mut filter = Self {
            project: project.into(),
            exclude,
            tracked,
            ignored_by: None,
            layers: Vec::new(),
        };
        filter.inherit(warnings)?;

        let built_in = [".git", ".schedhost"].map(|name| ("built in".to_owned(), name));
        filter.add(Precedence::BuiltIn, project, built_in, warnings)?;
        let patterns = patterns.iter().map(|line| ("pattern".to_owned(), line.as_str()));
        filter.add(Precedence::Patterns, project, patterns, warnings)?;
        Ok(filter)
    }

    /// Reads the ignore files between the root of the surrounding repository and the project.
    fn inherit(&mut self, warnings: &mut Vec<String>) -> Result<(), Error> {
        let project = Rc::clone(&self.project);
        let folders: Vec<_> = project.ancestors().collect();
        let Some(root) = folders.iter().position(|folder| is_repository(folder)) else {
            return Ok(());
        };
        let mut ignored = false;
        for pair in folders[..=root].windows(2).rev() {
            *self = self.enter(pair[1], warnings)?;
            ignored |= self.find_match(pair[0], true).is_ignore();
        }
        if ignored {
            // The surrounding repository ignores the project. A catch-all such as `*` would still
            // exclude each of the project's files, so the layers that have one are dropped.
            let any_file = project.join("\0");
            self.layers.retain(|layer| !layer.find_match(&any_file, false).is_ignore());
        }
        Ok(())
    }

    /// Returns a copy of this filter with the ignore files of `folder` added.
    pub fn enter(&self, folder: &Path, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let mut inner = self.clone();
        let is_below_project =
            folder.parent().is_some_and(|above| above.starts_with(&self.project));
        if is_below_project && self.contains_tracked(folder) {
            inner.ignored_by = self.git_rule(folder, true);
        }
        if is_repository(folder) {
            // Git's rules stop at a submodule or a nested clone.
            inner.layers.retain(|layer| layer.precedence != Precedence::Git);
            let local = folder.join(".git/info/exclude");
            for file in gitconfig_excludes_path().into_iter().chain([local]) {
                inner.read(Precedence::Git, folder, &file, warnings)?;
            }
        }
        let gitignore = folder.join(".gitignore");
        // Git does not follow a link here.
        if !gitignore.is_symlink() {
            inner.read(Precedence::Git, folder, &gitignore, warnings)?;
        }
        inner.read(Precedence::Schedhost, folder, &folder.join(".schedhostignore"), warnings)?;
        Ok(inner)
    }

    /// Returns the rule that leaves `path` out, if there is one.
    pub fn excludes(&self, path: &Path, is_dir: bool) -> Option<String> {
        if let Some((_, kind)) = self.exclude.iter().find(|(excluded, _)| excluded == path) {
            return Some(kind.rule().to_owned());
        }
        match self.find_match(path, is_dir) {
            Match::Ignore(rule) if !self.is_decided_by_git(path, is_dir) => {
                Some(rule.display().to_string())
            }
            _ if let Some(rule) = self.git_rule(path, is_dir) => {
                (!self.contains_tracked(path)).then_some(rule)
            }
            Match::None if is_dir => {
                describe_generated(path).map(|what| format!("built in: {what}"))
            }
            _ => None,
        }
    }

    /// Returns the git rule that ignores `path`, unless a stronger layer mentions that path.
    fn git_rule(&self, path: &Path, is_dir: bool) -> Option<String> {
        if !self.is_decided_by_git(path, is_dir) {
            return None;
        }
        match self.find_match(path, is_dir) {
            _ if self.ignored_by.is_some() => self.ignored_by.clone(),
            Match::Ignore(rule) => Some(rule.display().to_string()),
            Match::None | Match::Whitelist(_) => None,
        }
    }

    fn is_decided_by_git(&self, path: &Path, is_dir: bool) -> bool {
        let mut stronger = self.layers.iter().filter(|layer| layer.precedence > Precedence::Git);
        stronger.all(|layer| layer.find_match(path, is_dir).is_none())
    }

    /// Returns whether `path` is a file that git tracks, or a folder above one.
    fn contains_tracked(&self, path: &Path) -> bool {
        let mut from_here = self.tracked.range(path.to_owned()..);
        from_here.next().is_some_and(|tracked| tracked.starts_with(path))
    }

    /// Returns whether a `.schedhostignore` includes this file by its exact name. A wildcard such
    /// as `!*.json` is not taken as consent to send a key.
    pub fn is_explicitly_included(&self, path: &Path) -> bool {
        let mut layers =
            self.layers.iter().rev().filter(|layer| layer.precedence == Precedence::Schedhost);
        let line = layers.find_map(|layer| {
            let matched = layer.patterns.matched(path.strip_prefix(&layer.folder).ok()?, false);
            matched.inner().copied()
        });
        line.is_some_and(|line| {
            let name = line.original().rsplit('/').next().unwrap_or_default();
            let name = name.strip_prefix('!').unwrap_or(name).replace('\\', "");
            line.is_whitelist() && path.file_name().is_some_and(|actual| *actual == *name)
        })
    }

    /// Returns the match of the strongest layer that mentions `path`.
    fn find_match(&self, path: &Path, is_dir: bool) -> Match<&Path> {
        let mut matches = self.layers.iter().rev().map(|layer| layer.find_match(path, is_dir));
        matches.find(|matched| !matched.is_none()).unwrap_or(Match::None)
    }

    fn read(
        &mut self,
        precedence: Precedence,
        folder: &Path,
        file: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        if !file.is_file() {
            return Ok(());
        }
        if file.metadata().cannot("inspect", file)?.len() > MAX_IGNORE_FILE_BYTES {
            let limit = ByteSize(MAX_IGNORE_FILE_BYTES).to_string();
            return Err(Error::FileTooLarge { path: file.to_owned(), limit });
        }
        let bytes = fs::read(file).cannot("read", file)?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        let name = file.strip_prefix(&self.project).unwrap_or(file).display();
        if malformed {
            warnings.push(format!("some lines of {name} are not UTF-8 and match nothing"));
        }
        let lines = text.split('\n').map(|line| line.strip_suffix('\r').unwrap_or(line));
        let origins = (1..).map(|number| format!("{name}:{number}"));
        self.add(precedence, folder, origins.zip(lines), warnings)
    }

    /// Adds a layer from lines and their origins.
    fn add<'a>(
        &mut self,
        precedence: Precedence,
        folder: &Path,
        lines: impl IntoIterator<Item = (String, &'a str)>,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        let mut builder = GitignoreBuilder::new(".");
        builder.allow_unclosed_class(false);
        for (origin, line) in lines {
            let rule = format!("{origin}: {line}");
            if builder.add_line(Some(PathBuf::from(&rule)), &translate_pattern(line)).is_err() {
                warnings.push(format!("{rule} is not a valid pattern and matches nothing"));
            }
        }
        let patterns = builder
            .build()
            .map_err(|cause| Error::IgnoreRules { origin: folder.display().to_string(), cause })?;
        self.layers.push(Rc::new(Layer { precedence, folder: folder.to_owned(), patterns }));
        self.layers.sort_by_key(|layer| layer.precedence);
        Ok(())
    }
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

/// Returns a description of `folder` if a tool generated it for use on this computer only.
fn describe_generated(folder: &Path) -> Option<&'static str> {
    if folder.ends_with("__pycache__") {
        Some("__pycache__")
    } else if folder.join("pyvenv.cfg").is_file() {
        Some("a virtual environment (pyvenv.cfg)")
    } else if folder.join("CACHEDIR.TAG").is_file() {
        Some("a cache (CACHEDIR.TAG)")
    } else {
        None
    }
}

/// Rewrites a git pattern for the `ignore` crate, which differs from git in two ways. To git, a
/// brace is a plain character, and `***` means `**`.
fn translate_pattern(line: &str) -> String {
    let mut translated = String::with_capacity(line.len());
    let mut characters = line.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\\' => translated.extend([character].into_iter().chain(characters.next())),
            '{' | '}' => translated.extend(['\\', character]),
            '*' if characters.peek() == Some(&'*') => {
                while characters.next_if_eq(&'*').is_some() {}
                translated.push_str("**");
            }
            _ => translated.push(character),
        }
    }
    translated
}
