//! A job's `setup` command. It runs in the mirror, so every later job gets a copy of what it made.

use std::path::{Path, PathBuf};

use super::{Preparer, digest, prelude::Prelude};
use crate::{Error, quote::sh, session::Lane};

impl Preparer<'_> {
    pub(super) async fn set_up(&self, prelude: &Prelude<'_>, data: &[String]) -> Result<(), Error> {
        let Some(setup) = &self.request.spec.setup else { return Ok(()) };
        let inputs = self.named_inputs(&setup.command).chain(setup.inputs.iter().cloned());
        let inputs = inputs.map(|input| self.snapshot.fingerprint(&input).unwrap_or_default());
        let context =
            [prelude.packages.to_string(), prelude.environment.unwrap_or_default().to_owned()];
        let key = digest(inputs.chain(context).chain(data.iter().cloned()));
        // What it made under other inputs is about to be overwritten, so those no longer count.
        let forget = sh!(
            r#"for old in {}/setup/*; do [ "${{old##*/}}" = {} ] || remove "$old"; done"#,
            self.mirror,
            key
        );
        self.run(Lane::Quick, &forget).await?;
        let cached = format!("{}/setup/{key}", self.mirror);
        self.once(&cached, "running setup", &prelude.running(&self.tree, &setup.command)).await
    }

    /// The project's files and folders that a command names; `make` names its Makefile.
    pub(super) fn named_inputs<'a>(
        &'a self,
        command: &'a str,
    ) -> impl Iterator<Item = PathBuf> + 'a {
        let words = command.split(|c: char| c.is_whitespace() || ";&|<>()'\"=".contains(c));
        words
            .flat_map(|word| {
                if word == "make" {
                    vec!["Makefile", "makefile", "GNUmakefile"]
                } else {
                    vec![word]
                }
            })
            .filter(|word| !word.is_empty() && self.snapshot.fingerprint(Path::new(word)).is_some())
            .map(PathBuf::from)
    }
}
