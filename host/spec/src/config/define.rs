//! The macro that turns the definition of each job key into everything that depends on it.

/// The keys under one heading of `--help` and of the reference page.
pub struct KeyGroup {
    pub heading: &'static str,
    pub keys: &'static [KeyInfo],
    /// Adds the group's flags to a command. Each flag's id is the name of its key.
    pub add_flags: fn(clap::Command) -> clap::Command,
}

/// What the reference page says about one key, besides what the JSON Schema has.
pub struct KeyInfo {
    pub name: &'static str,
    /// The default as a config file would spell it, or an empty string if there is none.
    pub default: &'static str,
}

pub fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Defines `Job`, `Role`, a struct of flags for each group, their merges, and the tables from which
/// the reference page is written. A key is written like this, and each of its three parts is
/// optional:
///
/// ```text
/// /// The description, for the reference page and the JSON Schema.
/// gpu: Option<String> {
///     default: "the default, as the reference page shows it",
///     role: Option<String> => replace,
///     flag:
///         /// The text for --help.
///         #[arg(long, value_name = "MODEL")]
///         Option<String> => replace,
/// }
/// ```
///
/// `role` lets a role set the key, and `flag` gives it a flag. Each names the type of that value,
/// and the function of the `merge` module that applies it to the job's own value.
macro_rules! job_keys {
    (
        $(group $flags:ident $heading:literal {$(
            $(#[doc = $doc:literal])+
            $key:ident: $type:ty {
                $(default: $default:literal,)?
                $(role: $role_type:ty => $role_merge:ident,)?
                $(flag: $(#[$($flag_attribute:tt)+])+ $wrapper:ident<$flag_type:ty>
                    => $flag_merge:ident,)?
            }
        )+})+
        role_only {$(
            $(#[doc = $role_doc:literal])+
            $role_key:ident: $role_only_type:ty { default: $role_default:literal, }
        )+}
    ) => {
        /// The keys of a job.
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct Job {$($(
            $(#[doc = $doc])+
            #[serde(skip_serializing_if = "is_unset")]
            pub $key: $type,
        )+)+}

        /// The keys of a role. A key that is left out is inherited from the job.
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct Role {
            $($($(
                /// This overrides the job's key of the same name.
                #[serde(skip_serializing_if = "is_unset")]
                pub $key: $role_type,
            )?)+)+
            $(
                $(#[doc = $role_doc])+
                #[serde(skip_serializing_if = "is_unset")]
                pub $role_key: $role_only_type,
            )+
        }

        impl Role {
            fn merge_into(&self, job: &mut Job) {
                $($($(merge::$role_merge(&mut job.$key, &self.$key);)?)+)+
            }
        }

        $(
            #[derive(Clone, Default, clap::Args)]
            #[command(next_help_heading = $heading)]
            pub struct $flags {$($(
                $(#[$($flag_attribute)+])+
                pub $key: $wrapper<$flag_type>,
            )?)+}

            impl $flags {
                fn merge_into(&self, job: &mut Job) {
                    $($(merge::$flag_merge(&mut job.$key, &self.$key);)?)+
                }
            }
        )+

        pub const KEY_GROUPS: &[KeyGroup] = &[$(KeyGroup {
            heading: $heading,
            keys: &[$(KeyInfo {
                name: stringify!($key),
                default: concat!($($default)?),
            }),+],
            add_flags: <$flags as clap::Args>::augment_args,
        }),+];

        pub const ROLE_ONLY_KEYS: &[KeyInfo] = &[$(KeyInfo {
            name: stringify!($role_key),
            default: $role_default,
        }),+];
    };
}
pub(super) use job_keys;
