//! Parses `--plugin` and `--launcher`, each with the `--set` flags that follow it.
//!
//! They are parsed by hand, since a derived parser forgets the order of different flags.

use std::fmt;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches, error::ErrorKind};
use itertools::Itertools;
use schedhost_spec::config::values::parse_setting;
use serde_json::{Map, Value};

pub(super) const PLUGIN: &str = "plugin";
const LAUNCHER: &str = "launcher";
const SET: &str = "set";

/// The plugins named on the command line, in the order given.
pub struct PluginFlags(pub Vec<PluginFlag>);

pub struct PluginFlag {
    pub name: String,
    pub settings: Map<String, Value>,
    /// Whether `--launcher` named the plugin. Otherwise the plugin's exports determine its kind.
    pub is_launcher: bool,
}

/// The settings are shown too, because they tell two uses of one plugin apart.
impl fmt::Display for PluginFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.settings.iter().try_for_each(|(key, value)| write!(f, " {key}={value}"))
    }
}

/// Returns the `--launcher` flag, which only commands that start jobs add.
pub(super) fn launcher_flag() -> Arg {
    repeatable(LAUNCHER, "LAUNCHER")
        .help("Start the command through torchrun, docker or another launcher; several apply in order")
        .help_heading("Job")
}

impl Args for PluginFlags {
    fn augment_args(command: Command) -> Command {
        command.args([
            repeatable(PLUGIN, "PLUGIN")
                .help("Use this policy: a .wasm file, or the name of a built-in one"),
            repeatable(SET, "KEY=VALUE")
                .value_parser(parse_setting)
                .help("Give a setting to the plugin that is named before this flag"),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for PluginFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let flags = |id| {
            given::<String>(matches, id).map(move |(position, name)| {
                (position, PluginFlag { name, settings: Map::new(), is_launcher: id == LAUNCHER })
            })
        };
        let flags = flags(PLUGIN).chain(flags(LAUNCHER)).sorted_by_key(|(position, _)| *position);
        let (positions, mut flags): (Vec<_>, Vec<_>) = flags.unzip();
        for (position, (key, value)) in given::<(String, Value)>(matches, SET) {
            // A `--set` that comes before every plugin belongs to the first plugin.
            let owner = positions.partition_point(|&flag| flag < position).saturating_sub(1);
            let Some(owner) = flags.get_mut(owner) else {
                let problem = "--set needs a plugin to give the setting to; name one before it";
                return Err(Error::raw(ErrorKind::MissingRequiredArgument, problem));
            };
            owner.settings.insert(key, value);
        }
        Ok(Self(flags))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

fn repeatable(name: &'static str, value_name: &'static str) -> Arg {
    Arg::new(name).long(name).value_name(value_name).action(ArgAction::Append)
}

/// Returns a flag's values, each with its position on the command line. There are none if the
/// command has no such flag.
fn given<T: Clone + Send + Sync + 'static>(
    matches: &ArgMatches,
    id: &'static str,
) -> impl Iterator<Item = (usize, T)> {
    let values = matches.try_get_many::<T>(id).ok().flatten();
    let placed = values.and_then(|values| Some(matches.indices_of(id)?.zip(values.cloned())));
    placed.into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::args::{Cli, Command};

    fn plugins(line: &str) -> Result<Vec<String>, clap::Error> {
        let plugins = match Cli::try_parse_from(line.split(' '))?.command {
            Command::Run(run) => run.plugins,
            Command::Serve(serve) => serve.plugins,
            _ => unreachable!(),
        };
        Ok(plugins.0.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_setting_belongs_to_the_plugin_before_it() {
        let line = "schedhost run --set a=1 --launcher x --plugin y --set b=2 --launcher z";
        assert_eq!(plugins(line).unwrap(), ["x a=1", "y b=2", "z"]);
        let line = "schedhost serve --plugin x --set a=1 --plugin y";
        assert_eq!(plugins(line).unwrap(), ["x a=1", "y"]);
        assert!(plugins("schedhost run --set a=1").is_err());
    }
}
