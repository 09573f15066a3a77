//! Identifies a plugin's kind from its exports, and links the imports that this kind may use.

use wasmtime::component::{Component, HasSelf, InstancePre, Linker, types::ComponentItem};

use crate::{
    PluginKind, Problem, WIT_VERSION,
    bindings::{
        cloud::schedhost::plugin::{exec, http},
        log,
    },
    context::Context,
    text::sanitize,
    wasi,
};

const PACKAGE: &str = "schedhost:plugin";
/// The interface that a launcher for an external scheduler exports instead of `launcher`.
const DELEGATION: &str = "delegation";

/// The parts of an interface's full name, such as `wasi:io/poll@0.2.3`.
struct InterfaceName<'a> {
    package: &'a str,
    interface: &'a str,
    version: &'a str,
}

impl<'a> InterfaceName<'a> {
    fn parse(name: &'a str) -> Self {
        let (path, version) = name.split_once('@').unwrap_or((name, "unversioned"));
        let (package, interface) = path.split_once('/').unwrap_or(("", path));
        Self { package, interface, version }
    }

    /// Returns whether this interface is compatible with `version`. Before 1.0, two versions are
    /// compatible if they differ only in their last number.
    fn is_compatible_with(&self, version: &str) -> bool {
        let series = |version: &str| Some(version.rsplit_once('.')?.0.to_owned());
        series(self.version) == series(version) && !self.version.contains('-')
    }
}

/// Returns a component's kind, and the version of `wit/` that it was built for.
pub(crate) fn identify(component: &Component) -> Result<(PluginKind, String), Problem> {
    let component_type = component.component_type();
    let exports =
        component_type.exports(component.engine()).map(|(name, _)| InterfaceName::parse(name));
    let plugin_exports: Vec<_> = exports.filter(|name| name.package == PACKAGE).collect();
    if let Some(incompatible) =
        plugin_exports.iter().find(|name| !name.is_compatible_with(WIT_VERSION))
    {
        return Err(Problem::OtherVersion(sanitize(incompatible.version)));
    }
    let identity = plugin_exports.iter().find_map(|name| {
        let kind = PluginKind::ALL.into_iter().find(|kind| kind.interface() == name.interface);
        let kind = kind.or((name.interface == DELEGATION).then_some(PluginKind::Launcher))?;
        Some((kind, name.version.to_owned()))
    });
    identity.ok_or(Problem::NoInterface)
}

/// Returns whether a component exports the interface for handing jobs to an external scheduler.
pub(crate) fn exports_delegation(component: &Component) -> bool {
    let component_type = component.component_type();
    let mut exports =
        component_type.exports(component.engine()).map(|(name, _)| InterfaceName::parse(name));
    exports.any(|name| (name.package, name.interface) == (PACKAGE, DELEGATION))
}

/// Links the imports that a component's kind may use, and rejects a component with any others.
pub(crate) fn link(
    component: &Component,
    kind: PluginKind,
    version: &str,
) -> Result<InstancePre<Context>, Problem> {
    let engine = component.engine();
    let incompatible = |error| Problem::incompatible(version, &error);
    let mut linker = Linker::new(engine);
    log::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context).map_err(incompatible)?;
    if kind == PluginKind::Cloud {
        http::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context)
            .map_err(incompatible)?;
        exec::add_to_linker::<_, HasSelf<_>>(&mut linker, |context| context)
            .map_err(incompatible)?;
    }
    for (import, item) in component.component_type().imports(engine) {
        let name = InterfaceName::parse(import);
        let forbidden = || Problem::Forbidden { import: sanitize(import), kind };
        let ComponentItem::ComponentInstance(instance) = item.ty else { return Err(forbidden()) };
        let items: Vec<_> = instance.exports(engine).collect();
        let has_only_types =
            items.iter().all(|(_, item)| matches!(item.ty, ComponentItem::Type(_)));
        match (name.package, name.interface) {
            _ if has_only_types => {}
            (PACKAGE, "log") => {}
            (PACKAGE, "http" | "exec") if kind == PluginKind::Cloud => {}
            (package, interface)
                if wasi::PACKAGES.contains(&package) && name.is_compatible_with("0.2.0") =>
            {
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
