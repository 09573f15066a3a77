//! Parses mounts as users write them, and formats them for Docker.

use schedhost_sdk::launcher::Mount;
use serde::Deserialize;

/// A bind mount, written as `PATH`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Bind(pub Mount);

impl TryFrom<String> for Bind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mount = match text.split(':').collect::<Vec<_>>()[..] {
            [path] => Some(Mount::writable(path, path)),
            [source, target] | [source, target, "rw"] => Some(Mount::writable(source, target)),
            [source, target, "ro"] => Some(Mount::read_only(source, target)),
            _ => None,
        };
        let is_absolute =
            |mount: &Mount| mount.source.starts_with('/') && mount.target.starts_with('/');
        mount.filter(is_absolute).map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not a valid mount; write SOURCE:TARGET or SOURCE:TARGET:ro, with \
                 absolute paths"
            )
        })
    }
}

/// Returns the value of `--mount`, which is a line of CSV. Unlike `--volume`, that option takes any
/// path, and does not create an empty folder for a missing source.
pub fn option(Mount { source, target, writable }: &Mount) -> String {
    let field = |text: String| {
        if text.contains([',', '"', '\n', '\r']) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text
        }
    };
    let source = field(format!("source={source}"));
    let target = field(format!("target={target}"));
    format!("type=bind,{source},{target}{}", if *writable { "" } else { ",readonly" })
}

/// Keeps only the last mount for each target, because Docker refuses two mounts at one place.
pub fn distinct<'a>(mounts: impl Iterator<Item = &'a Mount>) -> Vec<&'a Mount> {
    let mut kept: Vec<&Mount> = Vec::new();
    for mount in mounts {
        kept.retain(|earlier| earlier.target != mount.target);
        kept.push(mount);
    }
    kept
}
