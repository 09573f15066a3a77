//! Derives the names of cache folders on machines.
//!
//! The texts that are hashed here are a stored format: any change makes every machine install its
//! packages and run each `setup` again. They look like `Debug` output because release 0.1.0 used
//! that, and are spelled out so that renaming a type or a variant cannot change them.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use itertools::Itertools;
use schedhost_core::{DataSource, Environment, JobSpec};

/// Hashes `parts` into a short name for a cache folder.
pub(super) fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(blake3::hash(part.as_ref()).as_bytes());
    }
    hasher.finalize().to_hex()[..16].to_owned()
}

/// Returns the name of the job's mirror. A mirror is locked while its job is set up, so only jobs
/// with the same setup share one.
pub(super) fn mirror_key(spec: &JobSpec) -> String {
    digest([mirror_identity(spec)])
}

/// Returns the part of a key that stands for these variables.
pub(super) fn variables_identity<'a>(
    variables: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> String {
    variables.into_iter().map(|(name, value)| format!("{name}={value}\0")).collect()
}

/// Returns the part of a build's key that names the project's unlisted package.
pub(super) fn unlisted_package_identity(package: Option<&Path>) -> String {
    optional(package.map(quoted_path))
}

/// Returns the part of a build's key that stands for one output of an earlier job.
pub(super) fn input_identity(
    source: &Path,
    modified: Option<SystemTime>,
    paths: &[PathBuf],
) -> String {
    let paths = paths.iter().map(|path| quoted_path(path)).join(", ");
    format!("{} {} [{paths}]", quoted_path(source), optional(modified.map(time)))
}

fn mirror_identity(spec: &JobSpec) -> String {
    let project = quoted_path(&spec.project);
    let environment = match &spec.environment {
        Environment::Detect => "Detect".to_owned(),
        Environment::File(list) => format!("File({})", quoted_path(list)),
        Environment::Activate(command) => format!("Activate({})", quoted(command)),
        Environment::None => "None".to_owned(),
    };
    let command = optional(spec.setup.as_ref().map(|setup| quoted(&setup.command)));
    let data = spec.data.iter().map(|(path, source)| data_identity(path, source)).join(", ");
    format!("mirror of {project} {environment} {command} {{{data}}}")
}

fn data_identity(path: &Path, source: &DataSource) -> String {
    let source = match source {
        DataSource::Path(host_path) => format!("Path({})", quoted_path(host_path)),
        DataSource::Fetch(command) => format!("Fetch({})", quoted(command)),
        DataSource::OnMachine(machine_path) => format!("OnMachine({})", quoted(machine_path)),
    };
    format!("{}: {source}", quoted_path(path))
}

fn optional(text: Option<String>) -> String {
    text.map_or_else(|| "None".to_owned(), |text| format!("Some({text})"))
}

fn time(time: SystemTime) -> String {
    const NANOS_PER_SECOND: i128 = 1_000_000_000;
    let nanos = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    let seconds = nanos.div_euclid(NANOS_PER_SECOND);
    let fraction = nanos.rem_euclid(NANOS_PER_SECOND);
    format!("SystemTime {{ tv_sec: {seconds}, tv_nsec: {fraction} }}")
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", escaped(text))
}

fn quoted_path(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        text += &escaped(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    format!("\"{text}\"")
}

/// Escapes text as in a Rust string literal, where a single quote stands for itself.
fn escaped(text: &str) -> String {
    let escape = |c: char| if c == '\'' { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsStr, time::Duration};

    use schedhost_core::Setup;

    use super::*;

    #[test]
    fn a_mirror_has_the_identity_that_release_0_1_0_gave_it() {
        let mut spec = JobSpec { project: "/p".into(), ..JobSpec::default() };
        assert_eq!(mirror_identity(&spec), r#"mirror of "/p" Detect None {}"#);
        spec.environment = Environment::None;
        assert_eq!(mirror_identity(&spec), r#"mirror of "/p" None None {}"#);
        spec.environment = Environment::File("r.txt".into());
        assert_eq!(mirror_identity(&spec), r#"mirror of "/p" File("r.txt") None {}"#);

        spec.environment = Environment::Activate(". env".into());
        spec.setup = Some(Setup { command: "make 'a'\n".into(), inputs: Vec::new() });
        spec.data.insert("a".into(), DataSource::Path("/d".into()));
        spec.data.insert("b".into(), DataSource::Fetch("get".into()));
        spec.data.insert("c".into(), DataSource::OnMachine("~/d".into()));
        let expected = concat!(
            r#"mirror of "/p" Activate(". env") Some("make 'a'\n") "#,
            r#"{"a": Path("/d"), "b": Fetch("get"), "c": OnMachine("~/d")}"#
        );
        assert_eq!(mirror_identity(&spec), expected);
    }

    #[test]
    fn odd_text_is_escaped_as_debug_output_escapes_it() {
        let text = "\u{301}a'\"\\\n\r\t\0\u{1b}\u{7f}é e\u{301}\u{200b}日本";
        assert_eq!(quoted(text), format!("{text:?}"));
        let bytes = [text.as_bytes(), b"\xff\xe2\x82z"].concat();
        let path = Path::new(OsStr::from_bytes(&bytes));
        assert_eq!(quoted_path(path), format!("{path:?}"));
    }

    #[test]
    fn the_parts_of_a_builds_key_are_those_of_release_0_1_0() {
        assert_eq!(unlisted_package_identity(Some(Path::new(""))), r#"Some("")"#);
        assert_eq!(unlisted_package_identity(None), "None");
        let paths = ["a", "b"].map(PathBuf::from);
        let modified = Some(UNIX_EPOCH + Duration::new(5, 7));
        let expected = r#""/s" Some(SystemTime { tv_sec: 5, tv_nsec: 7 }) ["a", "b"]"#;
        assert_eq!(input_identity(Path::new("/s"), modified, &paths), expected);
        let early = UNIX_EPOCH - Duration::new(5, 7);
        assert_eq!(time(early), format!("{early:?}"));
    }
}
