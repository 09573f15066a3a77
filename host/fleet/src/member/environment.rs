//! Gives a member's processes the environment of the command that submitted the job.

use std::{env, sync::Arc};

use schedhost_core::is_variable_name;

use crate::{Variables, quote::exports};

/// The variables that replace a shell's own. By default there are none, and the shell's stay.
#[derive(Clone, Default)]
pub(crate) struct InheritedEnvironment(Option<Arc<Variables>>);

impl InheritedEnvironment {
    pub fn new(variables: Option<Arc<Variables>>) -> Self {
        Self(variables)
    }

    pub fn variables(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().flat_map(|variables| variables.iter())
    }

    /// Returns shell text that turns a shell's environment into the inherited one. The machine's
    /// environment file overrides inherited variables, as it overrides a login's.
    pub fn script(&self) -> String {
        let Some(inherited) = &self.0 else { return String::new() };
        let own = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let unwanted = own.filter(|name| is_variable_name(name) && !inherited.contains_key(name));
        unwanted.map(|name| format!("unset {name}\n")).collect::<String>()
            + &exports(inherited.iter().filter(|(name, _)| is_variable_name(name)))
            + "load_environment\n"
    }
}
