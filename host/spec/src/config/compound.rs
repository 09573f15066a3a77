//! Values that a config file may write as a list or a table.

use std::{borrow::Cow, num::NonZero, path::PathBuf};

use indexmap::IndexMap;
use schedhost_core::OnLoss;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, Error},
};
use serde_json::{Map, Value, json};

use super::values::{Text, schema};

/// A list, which may be written as its only item.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Many<T>(pub Vec<T>);

impl<T> Default for Many<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Many<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = match toml::Value::deserialize(deserializer)? {
            toml::Value::Array(items) => items,
            item => vec![item],
        };
        let parse = |item: toml::Value| {
            T::deserialize(item).map_err(|error| D::Error::custom(error.message()))
        };
        items.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, try_from = "toml::Value")]
pub enum Command {
    Argv(Vec<String>),
    Shell(String),
}

impl TryFrom<toml::Value> for Command {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = |value| Text::try_from(value).map(|text| text.0);
        let command = match value {
            toml::Value::Array(words) => {
                Self::Argv(words.into_iter().map(text).collect::<Result<_, _>>()?)
            }
            line => Self::Shell(text(line)?),
        };
        match &command {
            Self::Argv(words) if words.first().is_none_or(String::is_empty) => {
                Err("the command is empty".into())
            }
            Self::Shell(line) if line.trim().is_empty() => Err("the command is empty".into()),
            _ => Ok(command),
        }
    }
}

/// A count, or a table with `min` and `max`. Each is text until a sweep's values are filled in.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Nodes {
    pub min: String,
    pub max: String,
}

impl Serialize for Nodes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let count = |text: &String| text.parse::<u64>().map_or_else(|_| json!(text), Value::from);
        if self.min == self.max {
            count(&self.min).serialize(serializer)
        } else {
            json!({ "min": count(&self.min), "max": count(&self.max) }).serialize(serializer)
        }
    }
}

impl From<NonZero<u16>> for Nodes {
    fn from(count: NonZero<u16>) -> Self {
        Self { min: count.to_string(), max: count.to_string() }
    }
}

impl TryFrom<toml::Value> for Nodes {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let count = |value: Option<toml::Value>| match value {
            Some(toml::Value::Integer(count @ 0..)) => Ok(count.to_string()),
            Some(toml::Value::String(text)) if text.contains('{') => Ok(text),
            _ => Err("expected a whole number from 1, a matrix key such as \"{size}\", \
                      or a range such as { min = 1, max = 4 }"
                .to_owned()),
        };
        let (min, max) = match value {
            toml::Value::Table(mut range) if range.len() == 2 => {
                (range.remove("min"), range.remove("max"))
            }
            other => (Some(other.clone()), Some(other)),
        };
        Ok(Self { min: count(min)?, max: count(max)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct LossRule(pub OnLoss);

impl TryFrom<String> for LossRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "restart" => Ok(Self(OnLoss::Restart)),
            "replace" => Ok(Self(OnLoss::Replace)),
            "continue" => Ok(Self(OnLoss::Continue)),
            _ => Err(format!("expected \"restart\", \"replace\" or \"continue\", not {text:?}")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Data {
    Path(PathBuf),
    Fetch(String),
    OnMachine(String),
}

/// A plugin and its settings.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// A `.wasm` file, or the name of a built-in plugin.
    pub plugin: Option<String>,
    /// The plugin's settings. `schedhost plugin inspect PLUGIN` lists them.
    pub settings: Map<String, Value>,
}

/// A launcher, written as a name or as a table with `plugin` and `settings`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Launcher {
    pub plugin: String,
    pub settings: Map<String, Value>,
}

impl TryFrom<Value> for Launcher {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let Policy { plugin, settings } = match value {
            Value::String(name) => Policy { plugin: Some(name), settings: Map::new() },
            table => serde_json::from_value(table).map_err(|error| error.to_string())?,
        };
        Ok(Self { plugin: plugin.ok_or("a launcher's table needs `plugin`")?, settings })
    }
}

/// A job's launchers. [`Many`] cannot hold them, because it reads its items as TOML values, and a
/// setting that comes from a flag or from JSON may be null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct LauncherList(pub Vec<Launcher>);

impl TryFrom<Value> for LauncherList {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let items = match value {
            Value::Array(items) => items,
            item => vec![item],
        };
        items.into_iter().map(Launcher::try_from).collect::<Result<_, _>>().map(Self)
    }
}

/// The values of each key of a sweep, in the file's order.
pub type Matrix = IndexMap<String, Vec<MatrixValue>>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct MatrixValue(pub toml::Value);

impl Serialize for MatrixValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // JSON has no infinity and no dates. As text, they fill a placeholder in the same way.
        match &self.0 {
            toml::Value::Float(number) if !number.is_finite() => {
                serializer.collect_str(&format_args!("{number:?}"))
            }
            toml::Value::Datetime(time) => serializer.collect_str(time),
            value => value.serialize(serializer),
        }
    }
}

impl<T: JsonSchema> JsonSchema for Many<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}OrList", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({ "anyOf": [item, { "type": "array", "items": item }] })
    }
}

impl JsonSchema for LauncherList {
    fn schema_name() -> Cow<'static, str> {
        "LauncherList".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let table = generator.subschema_for::<Policy>();
        let item = json!({ "anyOf": [{ "type": "string" }, table] });
        json_schema!({ "anyOf": [item, { "type": "array", "items": item }] })
    }
}

schema!(Command, {
    "type": ["string", "array"],
    "items": { "type": ["string", "number", "boolean"] },
    "minItems": 1
});
schema!(Nodes, {
    "type": ["integer", "string", "object"],
    "minimum": 0,
    "properties": {
        "min": { "type": ["integer", "string"] },
        "max": { "type": ["integer", "string"] }
    },
    "required": ["min", "max"],
    "additionalProperties": false
});
schema!(LossRule, { "enum": ["restart", "replace", "continue"] });
schema!(MatrixValue, { "type": ["string", "number", "boolean"] });
