//! What a component exports, which tells its kind, and what that kind may import.

use std::fmt;

use wasmtime::component::{Component, HasSelf, InstancePre, Linker, types::ComponentItem};

use crate::{
    Plugin, Problem,
    bindings::log,
    cloud::CallState,
    guest::{Context, tame},
    wasi,
};

/// The version of the package in `wit/`.
pub const WIT_VERSION: &str = "0.1.0";
const PACKAGE: &str = "schedhost:plugin";
/// What a launcher for an outside engine exports, in place of `launcher`.
const DELEGATION: &str = "delegation";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Placement,
    Acquisition,
    Launcher,
    Cloud,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Placement, Self::Acquisition, Self::Launcher, Self::Cloud];

    /// The name of the interface that it exports.
    pub fn interface(self) -> &'static str {
        match self {
            Self::Placement => "placement",
            Self::Acquisition => "acquisition",
            Self::Launcher => "launcher",
            Self::Cloud => "cloud",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Placement => "placement policy",
            Self::Acquisition => "acquisition policy",
            Self::Launcher => "launcher",
            Self::Cloud => "cloud adapter",
        })
    }
}

/// An interface's full name, such as `wasi:io/poll@0.2.3`, taken apart.
struct Name<'a> {
    package: &'a str,
    interface: &'a str,
    version: &'a str,
}

impl<'a> Name<'a> {
    fn parse(name: &'a str) -> Self {
        let (path, version) = name.split_once('@').unwrap_or((name, "unversioned"));
        let (package, interface) = path.split_once('/').unwrap_or(("", path));
        Self { package, interface, version }
    }

    /// Before 1.0, versions fit each other if they differ in their last number alone.
    fn fits(&self, version: &str) -> bool {
        let series = |version: &str| Some(version.rsplit_once('.')?.0.to_owned());
        series(self.version) == series(version) && !self.version.contains('-')
    }
}

/// A component's kind, and the version of `wit/` that it was built for.
pub(crate) fn identify(component: &Component) -> Result<(Kind, String), Problem> {
    let shape = component.component_type();
    let exports = shape.exports(component.engine()).map(|(name, _)| Name::parse(name));
    let ours: Vec<_> = exports.filter(|name| name.package == PACKAGE).collect();
    if let Some(foreign) = ours.iter().find(|name| !name.fits(WIT_VERSION)) {
        return Err(Problem::OtherVersion(tame(foreign.version)));
    }
    let identity = ours.iter().find_map(|name| {
        let kind = Kind::ALL.into_iter().find(|kind| kind.interface() == name.interface);
        let kind = kind.or((name.interface == DELEGATION).then_some(Kind::Launcher))?;
        Some((kind, name.version.to_owned()))
    });
    identity.ok_or(Problem::NoInterface)
}

impl Plugin {
    /// Whether it is a launcher that hands jobs to an outside engine.
    pub fn delegates(&self) -> bool {
        let (shape, engine) = (self.linked.component().component_type(), self.linked.engine());
        let mut exports = shape.exports(engine).map(|(name, _)| Name::parse(name));
        self.kind() == Kind::Launcher
            && exports.any(|name| (name.package, name.interface) == (PACKAGE, DELEGATION))
    }
}

/// Gives a component the imports that its kind may have, and refuses it if it wants any other.
pub(crate) fn link(
    component: &Component,
    kind: Kind,
    version: &str,
) -> Result<InstancePre<Context>, Problem> {
    let engine = component.engine();
    let incompatible = |error| Problem::incompatible(version, &error);
    let mut linker = Linker::new(engine);
    log::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context).map_err(incompatible)?;
    if kind == Kind::Cloud {
        CallState::link(&mut linker).map_err(incompatible)?;
    }
    for (import, item) in component.component_type().imports(engine) {
        let (name, forbidden) =
            (Name::parse(import), || Problem::Forbidden { import: tame(import), kind });
        let ComponentItem::ComponentInstance(instance) = item.ty else { return Err(forbidden()) };
        let items: Vec<_> = instance.exports(engine).collect();
        let is_types_alone =
            items.iter().all(|(_, item)| matches!(item.ty, ComponentItem::Type(_)));
        match (name.package, name.interface) {
            _ if is_types_alone => {}
            (PACKAGE, "log") => {}
            (PACKAGE, "http" | "exec") if kind == Kind::Cloud => {}
            (package, interface) if wasi::PACKAGES.contains(&package) && name.fits("0.2.0") => {
                let mut linker = linker.instance(import).map_err(incompatible)?;
                let interface = format!("{package}/{interface}");
                for (name, item) in items {
                    wasi::link(&mut linker, &interface, name, &item.ty).map_err(incompatible)?;
                }
            }
            _ => return Err(forbidden()),
        }
    }
    linker.instantiate_pre(component).map_err(incompatible)
}
