//! The test inputs that ship with some built-in plugins, which cannot be tested without them.

use schedhost_sandbox::PluginKind;

#[derive(Clone, Copy, Debug, Default)]
pub struct BuiltinTestInputs {
    /// The job params, as pairs of a name and a value in JSON or plain text.
    pub params: &'static [(&'static str, &'static str)],
    pub command: Option<&'static str>,
    pub recording: Option<&'static str>,
}

macro_rules! recording {
    ($name:literal) => {
        Some(include_str!(concat!("../../../../plugins/clouds/", $name, ".recording.json")))
    };
}

impl BuiltinTestInputs {
    /// Returns the inputs for a plugin. They are looked up by the name that the plugin gives
    /// itself, so that a copy or a new build gets them too.
    pub fn with(kind: PluginKind, name: &str) -> Self {
        let nothing = Self::default();
        match (kind, name) {
            (PluginKind::Launcher, "docker") => {
                Self { params: &[("image", "python:3.12-slim")], ..nothing }
            }
            (PluginKind::Launcher, "tgs") => Self {
                params: &[("batch_size", "32"), ("iterations", "100")],
                command: Some("resnet50"),
                ..nothing
            },
            (PluginKind::Cloud, "vast") => Self { recording: recording!("vast"), ..nothing },
            (PluginKind::Cloud, "gce") => Self { recording: recording!("gce"), ..nothing },
            (PluginKind::Cloud, "compose") => Self { recording: recording!("compose"), ..nothing },
            _ => nothing,
        }
    }
}
