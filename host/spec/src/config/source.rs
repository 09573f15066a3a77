//! Parses the config file, and makes errors that point to its lines.

use std::fmt::Display;

use toml::de::{DeTable, DeValue};

use super::tables::Config;

const MAX_JOB_TABLES: usize = 10_000;

/// A mistake in a config file. A location is the file's name, with a line number if one is known.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{location}: not valid TOML: {message}\n    {line}")]
    Syntax { location: String, message: String, line: String },
    #[error("{location}: {path}: {message}")]
    Key { location: String, path: String, message: String },
    #[error("{file} has more than {MAX_JOB_TABLES} jobs; use a `matrix` for similar jobs")]
    TooManyJobs { file: String },
}

/// The name and text of a config file.
#[derive(Default)]
pub struct Source {
    name: String,
    text: String,
}

impl Source {
    pub fn new(name: String, text: &str) -> Self {
        // A carriage return left in a multi-line command would become part of its words.
        Self { name, text: text.replace("\r\n", "\n") }
    }

    pub fn parse(&self) -> Result<Config, ConfigError> {
        let location = |error: &toml::de::Error| self.location(error.span().map(|span| span.start));
        let document = toml::Deserializer::parse(&self.text).map_err(|error| {
            let line =
                error.span().and_then(|span| self.text.lines().nth(self.line_at(span.start) - 1));
            // An invisible character is the likeliest cause, so such characters are escaped.
            let visible = |c: char| {
                if c.is_control() || (c.is_whitespace() && c != ' ') {
                    c.escape_default().to_string()
                } else {
                    c.to_string()
                }
            };
            let line: String =
                line.unwrap_or_default().trim_ascii().chars().take(200).map(visible).collect();
            ConfigError::Syntax {
                location: location(&error),
                message: error.message().to_owned(),
                line,
            }
        })?;
        let config: Config =
            serde_path_to_error::deserialize(document).map_err(|error| ConfigError::Key {
                location: location(error.inner()),
                path: error.path().to_string(),
                message: reword(error.inner().message()),
            })?;
        if config.jobs.len() > MAX_JOB_TABLES {
            return Err(ConfigError::TooManyJobs { file: self.name.clone() });
        }
        Ok(config)
    }

    /// Makes an error about the key at `path`, with the line of that key or of its nearest table.
    pub fn error(&self, path: &[&str], message: impl Display) -> ConfigError {
        let document = DeTable::parse(&self.text).ok();
        let mut table = document.as_ref().map(|document| document.get_ref());
        let mut offset = None;
        for name in path {
            let Some((key, value)) = table.and_then(|table| table.get_key_value(*name)) else {
                break;
            };
            offset = Some(key.span().start);
            table = if let DeValue::Table(inner) = value.get_ref() { Some(inner) } else { None };
        }
        ConfigError::Key {
            location: self.location(offset),
            path: path.join("."),
            message: format!("{message:#}"),
        }
    }

    fn location(&self, offset: Option<usize>) -> String {
        offset.map_or_else(
            || self.name.clone(),
            |offset| format!("{}:{}", self.name, self.line_at(offset)),
        )
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`", and its Rust type names, in a
/// user's words.
fn reword(message: &str) -> String {
    let names: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    match names.split_first() {
        Some((unknown, known)) if message.starts_with("unknown ") => {
            format!("unknown key `{unknown}`; {}", suggestion(unknown, known.iter().copied()))
        }
        _ => [
            ("a nonzero u16", "a whole number from 1 to 65535"),
            ("a nonzero u32", "a whole number from 1"),
            ("a nonzero u64", "a whole number from 1"),
            ("u8", "a whole number from 0 to 255"),
            ("u32", "a whole number from 0"),
            ("i32", "a whole number"),
            ("a map", "a table"),
            ("a sequence", "a list"),
            ("struct Job", "a table, such as [jobs.NAME]"),
            ("struct Role", "a table, such as [jobs.NAME.roles.ROLE]"),
            ("struct Machine", "a table, such as [machines.NAME]"),
            ("struct Policy", "a table with `plugin` and `settings`"),
            ("struct Budget", "a table, such as [budget] with total = 25"),
            ("struct Cloud", "a table, such as [clouds.NAME]"),
            ("struct CredentialTable", "a table, such as { env = \"MY_KEY\" }"),
        ]
        .iter()
        .find_map(|(rust, plain)| {
            Some(format!(
                "{}expected {plain}",
                message.strip_suffix(rust)?.strip_suffix("expected ")?
            ))
        })
        .unwrap_or_else(|| message.to_owned()),
    }
}

/// Returns "did you mean ...?" if one of `known` is close to `typed`, and otherwise lists them all.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let typed = schedhost_core::one_line(typed, 100).to_lowercase();
    let similarity = |name: &str| strsim::normalized_damerau_levenshtein(&typed, name);
    match known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) if similarity(nearest) >= 0.6 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("expected one of {}", known.join(", ")),
        None => "there are none".into(),
    }
}

#[cfg(test)]
mod tests {
    use schedhost_test_support::fuzz;

    use super::*;
    use crate::{config::Job, draft::local_sgd, matrix};

    const SAMPLES: [&str; 2] = [
        r#"[jobs.a]
command = "train '{lr}' \"{n}\" ${n}"
matrix = { lr = [0.1, "a b"], n = [1, 2] }
nodes = { min = 1, max = "{n}" }
gpus = 0.5
cpus = 2
vram = 24
disk = "1.5 TB"
max_price = "$2.50"
max_run = "1h 30m"
grace = 10
ports = ["16006:6006", 80]
outputs = ["out/", "./*.json"]
env = { A = 1 }
params = { x = ["{n}", { y = "{lr}" }] }
launcher = ["torchrun", { plugin = "docker", settings = { user = "root" } }]
data = { "d/e" = { path = "~/d" } }
metrics = ["accuracy:PERCENTAGE", "loss"]
rounds = 10
quorum = 2
round_time = "90s"
outer = "nesterov"
outer_lr = 0.7
"#,
        r#"[budget]
total = 25.0
[machines.lab]
ssh = "me@lab:22"
memory = "512 MiB"
devices = [2, 3]
[clouds.c]
expiry = "12h"
credential = { env = "KEY", as = "bearer" }
[jobs.b.roles.ps]
command = ["python", "x.py"]
on_loss = "replace"
"#,
    ];

    #[test]
    fn fuzz_config_and_sweeps() {
        fuzz::run(1500, &SAMPLES, |bytes| {
            let source =
                Source { name: "file".into(), text: String::from_utf8_lossy(bytes).into() };
            let Ok(config) = source.parse() else { return false };
            for (name, job) in &config.jobs {
                assert!(
                    source.error(&["jobs", name, "nodes"], "").to_string().starts_with("file:")
                );
                let json = serde_json::to_string(job).unwrap();
                let copy: Job = serde_json::from_str(&json).unwrap();
                assert_eq!(serde_json::to_string(&copy).unwrap(), json);
                local_sgd::settings(job, 2).ok();
                let mut outputs = job.outputs.iter().flat_map(|paths| &paths.0);
                assert!(outputs.all(|path| path.0.iter().all(|part| part != "..")));
                let Some(crate::config::Command::Shell(line)) = &job.command else {
                    continue;
                };
                if let Ok(estimate @ ..1_000_000) = matrix::filled_bytes(&job.matrix, line) {
                    let points = matrix::points(&job.matrix).unwrap_or_default();
                    let bytes = points.iter().map(|point| point.fill(line).len() as u64);
                    assert!(bytes.sum::<u64>() <= estimate);
                    for point in points {
                        point.fill_shell(line);
                        point.fill_json(&mut job.params.clone().into());
                    }
                }
            }
            true
        });
    }
}
