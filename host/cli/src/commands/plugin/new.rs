//! `plugin new` writes a plugin from a template. The SDK is on no registry, so each gets a copy.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, DirEntry, include_dir};
use schedhost_fleet::command_line;
use schedhost_sandbox::PluginKind;

use crate::output::terminal::say;

macro_rules! embed {
    ($($path:expr),+) => {
        include_str!(concat!("../../../../../", $($path),+))
    };
}

static SDK_SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../sdk/rust/src");
static WIT: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../wit");
const FIXED_FILES: [(&str, &str); 5] = [
    (".gitignore", "/target\n/*.wasm\n"),
    ("sdk/Cargo.toml", embed!("sdk/rust/Cargo.toml")),
    ("sdk/README.md", embed!("sdk/rust/README.md")),
    ("sdk/LICENSE-APACHE", embed!("LICENSE-APACHE")),
    ("sdk/LICENSE-MIT", embed!("LICENSE-MIT")),
];
/// The names of crates that a plugin uses, which a plugin of the same name would hide.
const TAKEN_NAMES: [&str; 7] =
    ["alloc", "core", "schedhost_sdk", "serde", "serde_json", "std", "test"];
const MAX_NAME_CHARS: usize = 64;

pub fn new(folder: &Path, kind: PluginKind) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    check_name(&name)?;
    let is_empty = folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_empty || folder.symlink_metadata().is_err(),
        "{} exists, so nothing was written; choose another name",
        folder.display()
    );

    let source = template(kind);
    // Each template begins with a sentence on what it does.
    let summary = source.lines().next().unwrap_or_default().trim_matches(['/', '!', ' ', '.']);
    let manifest = embed!("plugins/templates/manifest.toml");
    let manifest = manifest.replace("@NAME@", &name).replace("@SUMMARY@", summary);

    let own = [("Cargo.toml", manifest.as_str()), ("src/lib.rs", source)];
    let single = own.into_iter().chain(FIXED_FILES).map(|(to, text)| (to.into(), text.as_bytes()));
    let files =
        single.chain(files_under(&SDK_SOURCES, "sdk/src")).chain(files_under(&WIT, "sdk/wit"));
    for (path, bytes) in files {
        let path = folder.join::<PathBuf>(path);
        let write =
            fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, bytes));
        write.with_context(|| format!("cannot write {}", path.display()))?;
    }
    let enter = command_line(["cd", &folder.to_string_lossy()]);
    say(format_args!(
        "Wrote the {kind} {name}; its code is in src/lib.rs. Try it with\n  \
         {enter} && cargo test && schedhost plugin build"
    ));
    Ok(())
}

fn template(kind: PluginKind) -> &'static str {
    match kind {
        PluginKind::Placement => embed!("plugins/templates/placement/src/lib.rs"),
        PluginKind::Acquisition => embed!("plugins/templates/acquisition/src/lib.rs"),
        PluginKind::Launcher => embed!("plugins/templates/launcher/src/lib.rs"),
        PluginKind::Cloud => embed!("plugins/templates/cloud/src/lib.rs"),
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(is_plain)
            && name.len() <= MAX_NAME_CHARS,
        "{name:?} is not a valid plugin name; begin with a letter, and use up to {MAX_NAME_CHARS} \
         letters, digits, - and _"
    );
    ensure!(
        !TAKEN_NAMES.contains(&name.replace('-', "_").as_str()),
        "{name} is the name of a crate that plugins use; choose another"
    );
    Ok(())
}

/// Returns each file of an embedded folder, with its path under `to`.
fn files_under(folder: &Dir<'static>, to: &str) -> Vec<(PathBuf, &'static [u8])> {
    let files = folder.entries().iter().flat_map(|entry| match entry {
        DirEntry::Dir(inner) => files_under(inner, to),
        DirEntry::File(file) => vec![(Path::new(to).join(file.path()), file.contents())],
    });
    files.collect()
}
