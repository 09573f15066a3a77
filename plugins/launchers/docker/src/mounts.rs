//! Mounts, as users write them and as Docker reads them.

use schedhost_sdk::launcher::Mount;
use serde::Deserialize;

/// `PATH`, `SOURCE:TARGET` or `SOURCE:TARGET:ro`.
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
                "{text:?} is no mount; write SOURCE:TARGET or SOURCE:TARGET:ro, with absolute paths"
            )
        })
    }
}

/// The value of `--mount`, which is a line of CSV. Unlike `--volume` it takes any path, and does
/// not make up an empty folder for one that is missing.
pub fn option(Mount { source, target, writable }: &Mount) -> String {
    let field = |text: String| match text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    };
    let (source, target) = (field(format!("source={source}")), field(format!("target={target}")));
    format!("type=bind,{source},{target}{}", if *writable { "" } else { ",readonly" })
}

/// Docker refuses two mounts at one place, so the later stands.
pub fn distinct<'a>(mounts: impl Iterator<Item = &'a Mount>) -> Vec<&'a Mount> {
    let mut kept: Vec<&Mount> = Vec::new();
    for mount in mounts {
        kept.retain(|earlier| earlier.target != mount.target);
        kept.push(mount);
    }
    kept
}
