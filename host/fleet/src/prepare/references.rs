//! Finds the project files and variables that a command uses, for the key of its cached result.

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{context::Context, key::variables_identity};

/// A larger file is data, which counts as an input but is not searched.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;
const MAKEFILES: [&str; 3] = ["Makefile", "makefile", "GNUmakefile"];
/// Installers and compilers read variables with these parts in their names, even if no command
/// mentions them.
const TOOL_WORDS: [&str; 21] = [
    "ARCH",
    "BUILD",
    "CC",
    "CFLAGS",
    "CMAKE",
    "COMPILE",
    "CONDA",
    "CPPFLAGS",
    "CUDA",
    "CXX",
    "CXXFLAGS",
    "ENDPOINT",
    "INDEX",
    "LDFLAGS",
    "MAMBA",
    "PDM",
    "PIP",
    "PIPENV",
    "POETRY",
    "PYTHONPATH",
    "UV",
];
/// A shell sets these by itself, so their values differ between terminals and mean nothing.
const SHELL_VARIABLES: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];

#[derive(Default)]
pub(super) struct References {
    /// The files that are named or imported, directly or through each other.
    pub files: BTreeSet<PathBuf>,
    /// The folders that the command itself names.
    pub named_folders: Vec<PathBuf>,
    /// Every identifier in the command and in those files.
    words: HashSet<String>,
}

impl References {
    /// Follows a shell command and `inputs` through the scripts and modules that they use.
    pub fn of_command(context: Context, command: &str, inputs: &[PathBuf]) -> Self {
        let mut found = Self::default();
        let is_folder = |word: &&str| {
            let path = Path::new(word);
            context.snapshot.file(path).is_none() && context.snapshot.fingerprint(path).is_some()
        };
        found.named_folders = path_words(command).filter(is_folder).map(Into::into).collect();
        found.add_words(command);
        let mut pending = candidates(command, false, &found.named_folders, Path::new(""));
        pending.extend(matching_files(context, path_words(command)));
        pending.extend_from_slice(inputs);
        while let Some(candidate) = pending.pop() {
            let Some((path, text)) = found.add_file(context, &candidate) else { continue };
            let extension = path.extension().and_then(|extension| extension.to_str());
            if matches!(extension, None | Some("py" | "sh" | "bash" | "mk")) {
                let folder = path.parent().unwrap_or(Path::new(""));
                let is_python = extension == Some("py");
                pending.extend(candidates(&text, is_python, &found.named_folders, folder));
                pending.extend(files_read_in_bulk(context, &text, is_python));
            }
        }
        found
    }

    /// Reads these files and adds those that they name, without following any further.
    pub fn of_files(context: Context, files: &[PathBuf]) -> Self {
        let mut found = Self::default();
        let texts = files.iter().filter_map(|file| found.add_file(context, file)).collect_vec();
        for (path, text) in texts {
            let named = path_words(&text).unique().map(|word| path.with_file_name(word));
            found.files.extend(named.filter_map(|named| Some(context.snapshot.file(&named)?.0)));
        }
        found
    }

    /// Returns whether each word of a file's name, numbers apart, appears in the searched text.
    pub fn mentions(&self, name: &str) -> bool {
        let words = name.split(|c: char| !c.is_alphanumeric() && c != '_');
        words
            .filter(|word| word.contains(char::is_alphabetic))
            .all(|word| self.words.contains(word))
    }

    /// Returns the job's variables that are mentioned or that configure a tool, as one text. On the
    /// local machine, the mentioned variables of the user's terminal count too.
    pub fn variables(&self, context: Context) -> String {
        let is_for_tool = |name: &str| name.split('_').any(|part| TOOL_WORDS.contains(&part));
        let own = context.request.spec.env.iter();
        let own = own.filter(|(name, _)| self.words.contains(*name) || is_for_tool(name));
        let inherited =
            context.spawner.inherited.into_iter().flat_map(|variables| variables.iter());
        let inherited = inherited.filter(|(name, _)| {
            self.words.contains(*name) && !SHELL_VARIABLES.contains(&name.as_str())
        });
        variables_identity(inherited.chain(own))
    }

    /// Returns the plain path and the text of a file that was not known yet and can be searched.
    fn add_file(&mut self, context: Context, path: &Path) -> Option<(PathBuf, String)> {
        let (path, size) = context.snapshot.file(path)?;
        if !self.files.insert(path.clone()) || size > MAX_SEARCHED_BYTES {
            return None;
        }
        let bytes = context.request.blob_store.read(context.snapshot, &path).ok()??;
        let text = String::from_utf8_lossy(&bytes);
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#')).join("\n");
        self.add_words(&code);
        Some((path, code))
    }

    fn add_words(&mut self, text: &str) {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        self.words.extend(words.map(String::from));
    }
}

/// Returns the paths that a script in `folder` may refer to. Most of them do not exist.
fn candidates(text: &str, is_python: bool, named: &[PathBuf], folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = path_words(text).unique().map(Into::into).collect();
    let mut modules = imported_modules(text);
    if is_python {
        // Python source that names another Python file usually only mentions it, as in a usage
        // text.
        paths.retain(|path| path.extension().is_none_or(|extension| extension != "py"));
    } else {
        let words = path_words(text).tuple_windows();
        modules.extend(words.filter(|(flag, _)| *flag == "-m").map(|(_, module)| module.into()));
        if path_words(text).contains(&"make") {
            paths.extend(MAKEFILES.map(PathBuf::from));
        }
    }
    paths.extend(modules.iter().flat_map(|module| module_files(module)));
    let roots = [folder, Path::new(""), Path::new("src")];
    let roots = roots.into_iter().chain(named.iter().map(PathBuf::as_path)).unique();
    roots.flat_map(|root| paths.iter().map(|path| root.join(path))).collect()
}

/// Returns the project's files that match any word with a wildcard. Only the text before the first
/// wildcard and after the last is compared, which errs on the side of more files.
fn matching_files<'a>(context: Context, words: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
    let patterns = words.filter(|word| word.contains(['/', '.'])).unique().filter_map(|word| {
        let word = word.trim_start_matches("./");
        Some((word.split_once(['*', '?'])?.0, word.rsplit_once(['*', '?'])?.1))
    });
    let patterns = patterns.collect_vec();
    let matches = |path: &&Path| {
        let path = path.to_string_lossy();
        patterns.iter().any(|(start, end)| path.starts_with(start) && path.contains(end))
    };
    context.snapshot.files().filter(matches).map(Into::into).collect()
}

/// Returns the non-Python files that a script reaches through a wildcard or a folder's name.
fn files_read_in_bulk(context: Context, text: &str, is_python: bool) -> Vec<PathBuf> {
    // In Python, a path is a whole string literal, and most other words are not paths.
    let words = if is_python {
        text.split(['"', '\'']).filter(|part| !part.contains(char::is_whitespace)).collect_vec()
    } else {
        path_words(text).collect()
    };
    let folders = words.iter().filter_map(|word| context.snapshot.resolve(word.as_ref()));
    let folders: HashSet<_> = folders.filter(|path| *path != Path::new("")).collect();
    let is_in_folder = |path: &&Path| path.ancestors().skip(1).any(|above| folders.contains(above));
    let mut files = matching_files(context, words.into_iter());
    files.extend(context.snapshot.files().filter(is_in_folder).map(Into::into));
    files.retain(|path| path.extension().is_none_or(|extension| extension != "py"));
    files
}

pub(super) fn path_words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || ";&|<>()[]{},:`'\"=".contains(c));
    words.filter(|word| !word.is_empty())
}

/// Returns the dotted names in Python's import statements. `from a import b` yields `a.b`.
fn imported_modules(text: &str) -> Vec<String> {
    let mut modules = Vec::new();
    for (position, keyword) in text.match_indices("import ") {
        let statement =
            text[..position].rsplit(['\n', ';', '"', '\'', ':']).next().unwrap_or_default();
        let package = match statement.split_whitespace().collect_vec()[..] {
            [] => String::new(),
            ["from", package] if package.ends_with('.') => package.to_owned(),
            ["from", package] => format!("{package}."),
            _ => continue,
        };
        let rest = text[position + keyword.len()..].trim_start();
        let names = match rest.strip_prefix('(') {
            Some(rest) => rest.split(')').next(),
            None => rest.split(['\n', ';', '"', '\'']).next(),
        };
        let names = names.unwrap_or_default().split(',');
        let names = names.filter_map(|name| name.split_whitespace().next());
        modules.extend(names.map(|name| format!("{package}{name}")));
    }
    modules
}

/// Returns the files that importing a module may run, including those of its parent packages.
fn module_files(module: &str) -> Vec<PathBuf> {
    let name = module.trim_start_matches('.');
    let parents = (module.len() - name.len()).saturating_sub(1);
    let mut path: PathBuf = std::iter::repeat_n("..", parents).collect();
    let mut files = Vec::new();
    for part in name.split('.') {
        path.push(part);
        files.extend([
            path.with_extension("py"),
            path.join("__init__.py"),
            path.join("__main__.py"),
        ]);
    }
    files
}
