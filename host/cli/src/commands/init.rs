//! `init` writes the example project.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use schedhost_compat::labml;
use schedhost_fleet::command_line;

use crate::output::terminal::say;

/// Embeds the example's files. They are named one by one, so that nothing left by a run in the
/// checkout is embedded.
macro_rules! example {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../examples/digits/", $name)))),*]
    };
}

const FILES: [(&str, &str); 4] =
    example!["schedhost.toml", "train.py", "requirements.txt", "README.md"];

pub fn init(folder: &Path) -> Result<()> {
    let exists = |name: &str| folder.join(name).symlink_metadata().is_ok();
    if exists(labml::FOLDER) {
        bail!(
            "this is a labml project, which `schedhost run -- COMMAND` runs as it is; \
             name a new folder for the example"
        );
    }
    let files = FILES.into_iter().filter(|(name, _)| *name != "README.md" || !exists(name));
    if let Some((name, _)) = files.clone().find(|(name, _)| exists(name)) {
        bail!("{} exists, so nothing was written; name a new folder", folder.join(name).display());
    }
    for (name, text) in files {
        let path = folder.join(name);
        let write = fs::create_dir_all(folder).and_then(|()| fs::write(&path, text));
        write.with_context(|| format!("cannot write {}", path.display()))?;
    }
    let run = command_line(["schedhost", "run", &folder.to_string_lossy()]);
    say(format_args!("Wrote the digits example. Train it with `{run}`."));
    Ok(())
}
