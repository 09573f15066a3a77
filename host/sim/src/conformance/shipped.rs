//! What some built-ins need in order to be tested at all.

use schedhost_sandbox::Kind;

#[derive(Clone, Copy, Debug, Default)]
pub struct Shipped {
    /// Names, each with a value in JSON or as text.
    pub params: &'static [(&'static str, &'static str)],
    pub command: Option<&'static str>,
    pub recording: Option<&'static str>,
}

macro_rules! recording {
    ($name:literal) => {
        Some(include_str!(concat!("../../../../plugins/clouds/", $name, ".recording.json")))
    };
}

impl Shipped {
    /// By the name that the plugin gives itself, so that a copy or a new build has it too.
    pub fn with(kind: Kind, name: &str) -> Self {
        let nothing = Self::default();
        match (kind, name) {
            (Kind::Launcher, "docker") => {
                Self { params: &[("image", "python:3.12-slim")], ..nothing }
            }
            (Kind::Launcher, "tgs") => Self {
                params: &[("batch_size", "32"), ("iterations", "100")],
                command: Some("resnet50"),
                ..nothing
            },
            (Kind::Cloud, "vast") => Self { recording: recording!("vast"), ..nothing },
            (Kind::Cloud, "gce") => Self { recording: recording!("gce"), ..nothing },
            (Kind::Cloud, "compose") => Self { recording: recording!("compose"), ..nothing },
            _ => nothing,
        }
    }
}
