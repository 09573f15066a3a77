//! The kinds of plugin.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PluginKind {
    Placement,
    Acquisition,
    Launcher,
    Cloud,
}

impl PluginKind {
    pub const ALL: [Self; 4] = [Self::Placement, Self::Acquisition, Self::Launcher, Self::Cloud];

    /// Returns the name of the interface that this kind of plugin exports.
    pub fn interface(self) -> &'static str {
        match self {
            Self::Placement => "placement",
            Self::Acquisition => "acquisition",
            Self::Launcher => "launcher",
            Self::Cloud => "cloud",
        }
    }
}

impl fmt::Display for PluginKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Placement => "placement policy",
            Self::Acquisition => "acquisition policy",
            Self::Launcher => "launcher",
            Self::Cloud => "cloud adapter",
        })
    }
}
