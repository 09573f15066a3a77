//! Generated bindings, and what the export macros expand to.

pub use crate::settings::{parse_settings, setting_names};

// The export macros of one interface can be generated only once in a crate. So each world is put
// together from two halves: what all kinds share, and the kind's own interface.
pub mod common {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package schedhost:sdk-common;
            world common-half {
                import schedhost:plugin/log@0.1.0;
                import schedhost:plugin/types@0.1.0;
                import schedhost:plugin/market@0.1.0;
                import schedhost:plugin/plans@0.1.0;
                export schedhost:plugin/plugin@0.1.0;
            }",
        world: "schedhost:sdk-common/common-half",
        generate_all,
        generate_unused_types: true,
        additional_derives: [PartialEq],
        pub_export_macro: true,
        export_macro_name: "export_common_half",
        default_bindings_module: "schedhost_sdk::glue::common",
    });
    pub use exports::schedhost::plugin::plugin as api;
}

macro_rules! half {
    ($kind:ident, $wit:tt, $export:tt, $path:tt $(, $shared:tt: $module:ident)?) => {
        pub mod $kind {
            wit_bindgen::generate!({
                path: "wit",
                inline: $wit,
                with: {
                    "schedhost:plugin/types@0.1.0": crate::glue::common::schedhost::plugin::types,
                    $($shared: crate::glue::common::schedhost::plugin::$module,)?
                },
                generate_all,
                additional_derives: [PartialEq],
                pub_export_macro: true,
                export_macro_name: $export,
                default_bindings_module: $path,
            });
            pub use exports::schedhost::plugin::$kind as api;
        }
    };
}

half!(
    placement,
    "package schedhost:sdk-placement; world policy-half { export schedhost:plugin/placement@0.1.0; }",
    "export_placement_half",
    "schedhost_sdk::glue::placement"
);
half!(
    launcher,
    "package schedhost:sdk-launcher; world launcher-half { export schedhost:plugin/launcher@0.1.0; }",
    "export_launcher_half",
    "schedhost_sdk::glue::launcher",
    "schedhost:plugin/plans@0.1.0": plans
);
half!(
    delegation,
    "package schedhost:sdk-delegation; world delegation-half { export schedhost:plugin/delegation@0.1.0; }",
    "export_delegation_half",
    "schedhost_sdk::glue::delegation",
    "schedhost:plugin/plans@0.1.0": plans
);
half!(
    acquisition,
    "package schedhost:sdk-acquisition; world acquisition-half { export schedhost:plugin/acquisition@0.1.0; }",
    "export_acquisition_half",
    "schedhost_sdk::glue::acquisition",
    "schedhost:plugin/market@0.1.0": market
);

// Of its imports, a component keeps only those that it calls, so other kinds get none of these.
pub mod cloud {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package schedhost:sdk-cloud;
            world cloud-half {
                import schedhost:plugin/http@0.1.0;
                import schedhost:plugin/exec@0.1.0;
                export schedhost:plugin/cloud@0.1.0;
            }",
        world: "schedhost:sdk-cloud/cloud-half",
        with: {
            "schedhost:plugin/types@0.1.0": crate::glue::common::schedhost::plugin::types,
            "schedhost:plugin/market@0.1.0": crate::glue::common::schedhost::plugin::market,
        },
        generate_all,
        additional_derives: [PartialEq],
        pub_export_macro: true,
        export_macro_name: "export_cloud_half",
        default_bindings_module: "schedhost_sdk::glue::cloud",
    });
    pub use exports::schedhost::plugin::cloud as api;
}

/// Declares `Exported`, which exports the `plugin` interface, and `STATE`, which `configure` fills.
#[doc(hidden)]
#[macro_export]
macro_rules! export_plugin {
    ($state:ty, $new:expr) => {
        $crate::export_plugin!($state, $new, env!("CARGO_PKG_NAME"));
    };
    ($state:ty, $new:expr, $name:expr) => {
        struct Exported;

        ::std::thread_local! {
            static STATE: ::std::cell::RefCell<Option<$state>> = const { ::std::cell::RefCell::new(None) };
        }

        impl $crate::glue::common::api::Guest for Exported {
            fn describe() -> $crate::glue::common::api::Description {
                let new: fn(_) -> $state = $new;
                $crate::glue::common::api::Description {
                    name: $name.into(),
                    version: env!("CARGO_PKG_VERSION").into(),
                    summary: env!("CARGO_PKG_DESCRIPTION").into(),
                    settings: $crate::glue::setting_names(new),
                }
            }

            fn configure(settings: String) -> ::std::result::Result<(), String> {
                // A panic is a bare trap to the host, unless its message is logged first.
                ::std::panic::set_hook(Box::new(|panic| $crate::error!("{panic}")));
                STATE.set(Some($new($crate::glue::parse_settings(&settings)?)));
                Ok(())
            }
        }

        #[cfg(target_family = "wasm")]
        $crate::glue::common::export_common_half!(Exported);
    };
}
