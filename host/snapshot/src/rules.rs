//! Which paths of a project are left out, and by which rule.

mod data_sets;
mod excluded;
mod private_keys;
mod secrets;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use bytesize::ByteSize;
pub use excluded::Excluded;
use ignore::{
    Match,
    gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path},
};
pub use secrets::Secrets;

use crate::{
    error::{Context, Error},
    link,
};

/// Of one ignore file.
const MAX_BYTES: u64 = 4 << 20;

/// What to leave out of a project, besides what its ignore files say.
///
/// The first of these to mention a path decides: `exclude`; `.schedhostignore` files, deepest
/// first; the names `.git` and `.schedhost`; `patterns`; git's ignore files; and last the rules
/// against `__pycache__`, virtual environments and folders that hold a `CACHEDIR.TAG`.
///
/// A file that passes those is still left out if it holds a private key or a credential, unless a
/// `!` line of a `.schedhostignore` gives its name in full.
#[derive(Clone, Default)]
pub struct Rules {
    /// Relative paths left out whole: data sets, the state folder.
    pub exclude: Vec<PathBuf>,
    /// Further patterns, read as a `.gitignore` at the top of the project.
    pub patterns: Vec<String>,
    /// Relative paths that git tracks although its ignore files match them, as after `git add -f`.
    pub tracked: BTreeSet<PathBuf>,
    /// Files that are secret whatever they hold, by relative path. Each has a description that
    /// completes "it holds".
    pub secret_files: BTreeMap<PathBuf, String>,
    /// Texts that no file may contain, each with such a description.
    pub credentials: BTreeMap<String, String>,
    /// Variables to which no file may assign something that looks like a key.
    pub credential_variables: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Git,
    Patterns,
    /// Above git's files, where a broad `!*/` or `!.*` does not mean the repository itself.
    Private,
    Schedhost,
}

/// One list of patterns, relative to `folder`.
struct Layer {
    rank: Rank,
    folder: PathBuf,
    patterns: Gitignore,
}

impl Layer {
    /// The last line that matches `path`, named as the user would look for it.
    fn verdict(&self, path: &Path, is_dir: bool) -> Match<&Path> {
        let Ok(path) = path.strip_prefix(&self.folder) else { return Match::None };
        self.patterns.matched(path, is_dir).map(|glob| glob.from().unwrap_or(&self.folder))
    }
}

/// The rules in force in one folder. Every path given to it is absolute.
#[derive(Clone)]
pub struct Filter {
    project: Rc<Path>,
    exclude: Rc<[PathBuf]>,
    tracked: Rc<BTreeSet<PathBuf>>,
    /// git's rule against this folder, which is entered only for the tracked files in it.
    ignored_by: Option<String>,
    /// From the weakest to the strongest.
    layers: Vec<Rc<Layer>>,
}

impl Filter {
    /// The rules that reach `project` from outside it.
    pub fn new(project: &Path, rules: &Rules, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let exclude = rules.exclude.iter().filter_map(|path| link::confine(path));
        let exclude = exclude.map(|path| project.join(path)).collect();
        let tracked = Rc::new(rules.tracked.iter().map(|path| project.join(path)).collect());
        let mut filter = Self {
            project: project.into(),
            exclude,
            tracked,
            ignored_by: None,
            layers: Vec::new(),
        };
        filter.inherit(warnings)?;

        let private = [".git", ".schedhost"].map(|name| ("built in".to_owned(), name));
        filter.add(Rank::Private, project, private, warnings)?;
        let patterns = rules.patterns.iter().map(|line| ("pattern".to_owned(), line.as_str()));
        filter.add(Rank::Patterns, project, patterns, warnings)?;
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
            ignored |= self.verdict(pair[0], true).is_ignore();
        }
        if ignored {
            // A catch-all such as `*` excludes the project just as well one file at a time.
            let any_file = project.join("\0");
            self.layers.retain(|layer| !layer.verdict(&any_file, false).is_ignore());
        }
        Ok(())
    }

    /// These rules with those of `folder` added.
    pub fn enter(&self, folder: &Path, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let mut inner = self.clone();
        let is_below_project =
            folder.parent().is_some_and(|above| above.starts_with(&self.project));
        if is_below_project && self.holds_tracked(folder) {
            inner.ignored_by = self.git_rule(folder, true);
        }
        if is_repository(folder) {
            // Git's rules stop at a submodule or a nested clone.
            inner.layers.retain(|layer| layer.rank != Rank::Git);
            let local = folder.join(".git/info/exclude");
            for file in gitconfig_excludes_path().into_iter().chain([local]) {
                inner.read(Rank::Git, folder, &file, warnings)?;
            }
        }
        let gitignore = folder.join(".gitignore");
        // Git does not follow a link here.
        if !gitignore.is_symlink() {
            inner.read(Rank::Git, folder, &gitignore, warnings)?;
        }
        inner.read(Rank::Schedhost, folder, &folder.join(".schedhostignore"), warnings)?;
        Ok(inner)
    }

    /// The rule that leaves `path` out, if one does.
    pub fn excludes(&self, path: &Path, is_dir: bool) -> Option<String> {
        if self.exclude.iter().any(|excluded| excluded == path) {
            return Some(excluded::DATA_RULE.to_owned());
        }
        match self.verdict(path, is_dir) {
            Match::Ignore(rule) if !self.is_gits_to_decide(path, is_dir) => {
                Some(rule.display().to_string())
            }
            _ if let Some(rule) = self.git_rule(path, is_dir) => {
                (!self.holds_tracked(path)).then_some(rule)
            }
            Match::None if is_dir => generated(path).map(|what| format!("built in: {what}")),
            _ => None,
        }
    }

    /// The rule of git's that ignores `path`, unless a stronger file mentions that path.
    fn git_rule(&self, path: &Path, is_dir: bool) -> Option<String> {
        if !self.is_gits_to_decide(path, is_dir) {
            return None;
        }
        match self.verdict(path, is_dir) {
            _ if self.ignored_by.is_some() => self.ignored_by.clone(),
            Match::Ignore(rule) => Some(rule.display().to_string()),
            Match::None | Match::Whitelist(_) => None,
        }
    }

    fn is_gits_to_decide(&self, path: &Path, is_dir: bool) -> bool {
        let mut stronger = self.layers.iter().filter(|layer| layer.rank > Rank::Git);
        stronger.all(|layer| layer.verdict(path, is_dir).is_none())
    }

    /// Whether `path` is one of [`Rules::tracked`], or a folder above one.
    fn holds_tracked(&self, path: &Path) -> bool {
        let mut from_here = self.tracked.range(path.to_owned()..);
        from_here.next().is_some_and(|tracked| tracked.starts_with(path))
    }

    /// Whether a `.schedhostignore` asks for this very file. A wildcard such as `!*.json` is not
    /// taken as consent to send a key.
    pub fn is_asked_for(&self, path: &Path) -> bool {
        let mut layers = self.layers.iter().rev().filter(|layer| layer.rank == Rank::Schedhost);
        let line = layers.find_map(|layer| {
            let verdict = layer.patterns.matched(path.strip_prefix(&layer.folder).ok()?, false);
            verdict.inner().copied()
        });
        line.is_some_and(|line| {
            let name = line.original().rsplit('/').next().unwrap_or_default();
            let name = name.strip_prefix('!').unwrap_or(name).replace('\\', "");
            line.is_whitelist() && path.file_name().is_some_and(|actual| *actual == *name)
        })
    }

    fn verdict(&self, path: &Path, is_dir: bool) -> Match<&Path> {
        let mut verdicts = self.layers.iter().rev().map(|layer| layer.verdict(path, is_dir));
        verdicts.find(|verdict| !verdict.is_none()).unwrap_or(Match::None)
    }

    fn read(
        &mut self,
        rank: Rank,
        folder: &Path,
        file: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        if !file.is_file() {
            return Ok(());
        }
        if file.metadata().cannot("inspect", file)?.len() > MAX_BYTES {
            let limit = ByteSize(MAX_BYTES).to_string();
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
        self.add(rank, folder, origins.zip(lines), warnings)
    }

    /// Adds a layer from lines and their origins.
    fn add<'a>(
        &mut self,
        rank: Rank,
        folder: &Path,
        lines: impl IntoIterator<Item = (String, &'a str)>,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        let mut builder = GitignoreBuilder::new(".");
        builder.allow_unclosed_class(false);
        for (origin, line) in lines {
            let rule = format!("{origin}: {line}");
            if builder.add_line(Some(PathBuf::from(&rule)), &respell(line)).is_err() {
                warnings.push(format!("{rule} is not a valid pattern and matches nothing"));
            }
        }
        let patterns = builder
            .build()
            .map_err(|cause| Error::Rules { origin: folder.display().to_string(), cause })?;
        self.layers.push(Rc::new(Layer { rank, folder: folder.to_owned(), patterns }));
        self.layers.sort_by_key(|layer| layer.rank);
        Ok(())
    }
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

/// Recognises a folder that a tool made for this computer alone.
fn generated(folder: &Path) -> Option<&'static str> {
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

/// Bridges two differences from `ignore`: to git a brace is a plain character, and `***` is `**`.
fn respell(line: &str) -> String {
    let mut spelled = String::with_capacity(line.len());
    let mut characters = line.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\\' => spelled.extend([character].into_iter().chain(characters.next())),
            '{' | '}' => spelled.extend(['\\', character]),
            '*' if characters.peek() == Some(&'*') => {
                while characters.next_if_eq(&'*').is_some() {}
                spelled.push_str("**");
            }
            _ => spelled.push(character),
        }
    }
    spelled
}
