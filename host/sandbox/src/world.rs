//! The calls that every kind of plugin answers, whichever WIT world it was built for.

use wasmtime::{Store, component::Instance};

use crate::{PluginKind, bindings, context::Context, text::sanitize};

/// The metadata that a plugin reports about itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub settings: Vec<String>,
}

/// The generated bindings of one kind of plugin.
pub(crate) trait Bindings: Sized {
    const KIND: PluginKind;

    fn bind(store: &mut Store<Context>, instance: &Instance) -> wasmtime::Result<Self>;

    fn describe(&self, store: &mut Store<Context>) -> wasmtime::Result<Description>;

    fn configure(
        &self,
        store: &mut Store<Context>,
        settings: &str,
    ) -> wasmtime::Result<Result<(), String>>;
}

macro_rules! bindings {
    ($kind:ident: $world:ty) => {
        impl Bindings for $world {
            const KIND: PluginKind = PluginKind::$kind;

            fn bind(store: &mut Store<Context>, instance: &Instance) -> wasmtime::Result<Self> {
                Self::new(store, instance)
            }

            fn describe(&self, store: &mut Store<Context>) -> wasmtime::Result<Description> {
                let reported = self.schedhost_plugin_plugin().call_describe(store)?;
                Ok(Description {
                    name: sanitize(&reported.name),
                    version: sanitize(&reported.version),
                    summary: sanitize(&reported.summary),
                    settings: reported.settings.iter().map(|name| sanitize(name)).collect(),
                })
            }

            fn configure(
                &self,
                store: &mut Store<Context>,
                settings: &str,
            ) -> wasmtime::Result<Result<(), String>> {
                self.schedhost_plugin_plugin().call_configure(store, settings)
            }
        }
    };
}
bindings!(Placement: bindings::placement::PlacementPlugin);
bindings!(Acquisition: bindings::acquisition::AcquisitionPlugin);
bindings!(Cloud: bindings::cloud::CloudPlugin);
bindings!(Launcher: bindings::launcher::LauncherPlugin);
bindings!(Launcher: bindings::delegation::DelegationPlugin);
