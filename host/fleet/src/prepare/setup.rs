//! A job's `setup` command. It runs in the mirror, so every later job gets a copy of what it made.

use std::path::PathBuf;

use super::{Preparer, digest, prelude::Prelude};
use crate::{Error, quote::sh, session::Lane};

impl Preparer<'_> {
    pub(super) async fn set_up(&self, prelude: &Prelude<'_>, data: &[String]) -> Result<(), Error> {
        let Some(setup) = &self.request.spec.setup else { return Ok(()) };
        let inputs = self.named_paths(&setup.command).chain(setup.inputs.iter().cloned());
        let context =
            [prelude.packages.to_string(), prelude.environment.unwrap_or_default().to_owned()];
        let key =
            digest([self.identify(&setup.command, inputs)].iter().chain(&context).chain(data));
        // What it made under other inputs is about to be overwritten, so those no longer count.
        self.await_other_setups(Some(&key)).await?;
        let forget = sh!(
            r#"for old in {}/setup/*; do [ "${{old##*/}}" = {} ] || remove "$old"; done"#,
            self.mirror,
            key
        );
        self.run(Lane::Quick, &forget).await?;
        let cached = format!("{}/setup/{key}", self.mirror);
        self.once(&cached, "running setup", &prelude.running(&self.tree, &setup.command)).await
    }

    /// Waits for any set-up that still works in the mirror although its lock is free: one that is
    /// being stopped, or that an earlier host started.
    pub(super) async fn await_other_setups(&self, own_key: Option<&str>) -> Result<(), Error> {
        if self.request.spec.setup.is_none() {
            return Ok(());
        }
        let list = sh!("unfinished_setups {}", self.mirror);
        let tries = self.run(Lane::Quick, &list).await?;
        for folder in tries.lines().filter(|folder| own_key.is_none_or(|key| !folder.contains(key)))
        {
            let process = self.workspace.process_in(format!("{}/{folder}", self.mirror));
            process.watch().until(|status| !status.alive || status.code == Some(0)).await;
        }
        Ok(())
    }

    /// The project's files and folders that a command names; `make` names its Makefile.
    pub(super) fn named_paths<'a>(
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
            .filter(|word| !word.is_empty() && self.snapshot.fingerprint(word.as_ref()).is_some())
            .map(PathBuf::from)
    }

    /// Stands for a command, its inputs, and those of the job's variables that they mention.
    pub(super) fn identify(&self, command: &str, inputs: impl Iterator<Item = PathBuf>) -> String {
        let (env, mut parts, mut text) =
            (&self.request.spec.env, vec![command.to_owned()], command.to_owned());
        for input in inputs {
            parts.extend(self.snapshot.fingerprint(&input));
            if !env.is_empty()
                && let Ok(Some(bytes)) = self.request.vault.read(self.snapshot, &input)
            {
                text += &format!(" {}", String::from_utf8_lossy(&bytes));
            }
        }
        let is_mentioned = |name: &str| {
            text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
        };
        parts.extend(
            env.iter()
                .filter(|(name, _)| is_mentioned(name))
                .map(|(name, value)| format!("{name}={value}")),
        );
        digest(parts)
    }
}
