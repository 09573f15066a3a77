//! Writes the JSON Schema and the reference page from the definitions of the keys.

use itertools::Itertools;
use schemars::generate::SchemaSettings;

use crate::config::{Config, KEY_GROUPS, KeyInfo, ROLE_ONLY_KEYS, Role};

const INTRODUCTION: &str = "\
# Job keys

<!-- `cargo xtask keys` writes this page from host/spec/src/config/keys.rs. -->

These are the keys of a `[jobs.NAME]` table in [`schedhost.toml`](configuration.md). A flag of `run` overrides the job's key,
and a [role's](roles.md) own key overrides both, except that `--cloud` also redirects each role that rents. A flag that may be
repeated adds to its key, apart from `--on`, `--cloud` and `--launcher`, which replace it.
";

/// Returns each generated file's path from the repository's root, and its contents.
pub fn generated_files() -> [(&'static str, String); 2] {
    [("docs/schedhost.schema.json", schema()), ("docs/job-keys.md", page())]
}

fn schema() -> String {
    // Draft 7 is the latest that the common TOML editors support.
    let schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<Config>();
    let mut schema = schema.to_value();
    // Another crate's features can make JSON maps keep their order, which must not change the file.
    schema.sort_all_objects();
    format!("{schema:#}\n")
}

fn page() -> String {
    let role_schema = schemars::schema_for!(Role).to_value();
    let mut page = INTRODUCTION.to_owned();
    for group in KEY_GROUPS {
        page += &format!("\n## {}\n\n", group.heading);
        page += "| Key | Flag | In a role | Default | Meaning |\n|---|---|---|---|---|\n";
        let command = (group.add_flags)(clap::Command::new("run"));
        for key in group.keys {
            let argument = command.get_arguments().find(|argument| argument.get_id() == key.name);
            let long = argument.and_then(clap::Arg::get_long);
            let flag = long.map(|long| format!("`--{long}`")).unwrap_or_default();
            let in_role =
                if role_schema["properties"].get(key.name).is_some() { "yes" } else { "" };
            page += &format!("| `{}` | {flag} | {in_role} | {} |\n", key.name, last_cells(key));
        }
    }
    page += "\n## Only in a role\n\n| Key | Default | Meaning |\n|---|---|---|\n";
    for key in ROLE_ONLY_KEYS {
        page += &format!("| `{}` | {} |\n", key.name, last_cells(key));
    }
    page
}

/// Returns the cells for a key's default and its meaning.
fn last_cells(key: &KeyInfo) -> String {
    let default = if key.default.is_empty() { String::new() } else { format!("`{}`", key.default) };
    format!("{default} | {}", key.doc_lines.iter().map(|line| line.trim()).join(" "))
}
