//! Single values, which are written the same way in the config file and on the command line.

use std::{
    path::{Component, Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use schedhost_core::{LogMetric, MetricFormat, Port, WHOLE, is_variable_name};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

/// A string, or a number or boolean as it is spelt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Text(pub String);

impl TryFrom<toml::Value> for Text {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(text) if text.contains('\0') => {
                Err("a NUL character cannot be passed on".into())
            }
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Float(number) => Ok(Self(format!("{number:?}"))),
            toml::Value::Array(_) | toml::Value::Table(_) => {
                Err(format!("expected a single value, not this {}", value.type_str()))
            }
            other => Ok(Self(other.to_string())),
        }
    }
}

/// Reads each type from a [`Text`], so that `2` and `"2"` mean the same.
macro_rules! deserialize_from_text {
    ($($type:ty),*) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Text::deserialize(deserializer)?.0.parse().map_err(D::Error::custom)
            }
        }
    )*};
}
deserialize_from_text!(Amount, Dollars, PortForward, Gpus, Memory, Metric, Period);
deserialize_from_text!(ProjectPath, Variable);

/// Gives a type with its own `Deserialize` the JSON Schema of what that accepts.
macro_rules! schema {
    ($type:ty, $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
pub(super) use schema;

schema!(Text, { "type": ["string", "number", "boolean"] });
schema!(Amount, { "type": ["number", "string"], "minimum": 0, "maximum": 1_000_000 });
schema!(Dollars, { "type": ["number", "string"], "minimum": 0, "examples": [2.5, "$2.50"] });
schema!(Gpus, { "type": ["number", "string"], "minimum": 0, "examples": [1, 0.5, "auto"] });
schema!(Memory, { "type": ["number", "string"], "minimum": 0, "examples": [24, "512 MiB"] });
schema!(Period, { "type": ["number", "string"], "minimum": 0, "examples": ["90s", "12h"] });
schema!(PortForward, { "type": ["integer", "string"], "examples": [6006, "16006:6006"] });
schema!(Metric, { "type": "string", "examples": ["loss", "accuracy:PERCENTAGE"] });
schema!(Variable, { "type": "string" });
schema!(ProjectPath, { "type": "string" });

/// A number from 0 to a million.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Amount(pub f64);

impl Amount {
    pub fn thousandths(self) -> u32 {
        (self.0 * f64::from(WHOLE)).round() as u32
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|number| (0.0..=1e6).contains(number));
        number.map(Self).ok_or_else(|| format!("expected a number from 0 to 1000000, not {text:?}"))
    }
}

/// An amount of money, which may be written with a leading `$`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Dollars(pub f64);

impl FromStr for Dollars {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = text.trim().trim_start_matches('$').parse().map(|Amount(n)| Self(n));
        amount.map_err(|_| format!("expected dollars, such as 2.50, not {text:?}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gpus {
    Whole(u32),
    /// A share of one GPU, in thousandths.
    Share(u32),
    Auto,
}

impl Serialize for Gpus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Whole(count) => serializer.serialize_u32(count),
            Self::Share(share) => serializer.serialize_f64(schedhost_core::units(share)),
            Self::Auto => serializer.serialize_str("auto"),
        }
    }
}

impl FromStr for Gpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse().map(Amount::thousandths) {
            _ if text == "auto" => Ok(Self::Auto),
            Ok(amount) if amount % WHOLE == 0 => Ok(Self::Whole(amount / WHOLE)),
            Ok(amount) if amount < WHOLE => Ok(Self::Share(amount)),
            _ => Err(format!(
                "expected a whole number, a share of one GPU such as 0.5, or \"auto\", not {text:?}"
            )),
        }
    }
}

/// A size in MiB. A bare number is decimal gigabytes, so that a "24 GB" card has at least 24.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory(pub u64);

impl Memory {
    /// Returns the size in decimal gigabytes, rounded up.
    pub fn gigabytes(self) -> u64 {
        (self.0.saturating_mul(1 << 20)).div_ceil(1_000_000_000)
    }
}

impl Serialize for Memory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{} MiB", self.0))
    }
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = match text.parse::<f64>() {
            Ok(_) => text.parse().ok().map(|Amount(gigabytes)| (gigabytes * 1e9) as u64),
            Err(_) => text.trim().parse().ok().map(|size: bytesize::ByteSize| size.as_u64()),
        };
        let expected = || format!("expected gigabytes, or a size such as \"512 MB\", not {text:?}");
        bytes.map(|bytes| Self(bytes >> 20)).ok_or_else(expected)
    }
}

/// How a round's mean becomes the next model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Outer {
    Mean,
    Nesterov,
}

/// What the differences between rounds are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Compress {
    None,
    Bf16,
    Int8,
    Int2,
    Sparse,
}

/// A length of time. A bare number is seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period(pub Duration);

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let period = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // The text is lowercased because humantime reads `M` as months.
            Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
        };
        period.map(Self).ok_or_else(|| {
            format!("expected a time such as \"90s\", \"30m\" or \"12h\", not {text:?}")
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortForward(pub Port);

impl Serialize for PortForward {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}:{}", self.0.local, self.0.remote))
    }
}

impl FromStr for PortForward {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        match (local.parse(), remote.parse()) {
            (Ok(local), Ok(remote @ 1..)) => Ok(Self(Port { local, remote })),
            _ => Err(format!("expected a port such as 6006, or \"LOCAL:PORT\", not {text:?}")),
        }
    }
}

/// A metric to read from the log, written as `NAME` or `NAME:FORMAT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Metric(pub LogMetric);

impl Metric {
    const MAX_NAME_BYTES: usize = 64;
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let format = match self.0.format {
            MetricFormat::Raw => "RAW",
            MetricFormat::Percentage => "PERCENTAGE",
        };
        serializer.collect_str(&format_args!("{}:{format}", self.0.name))
    }
}

impl FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, format) = text.rsplit_once(':').unwrap_or((text, "RAW"));
        let format = match format.trim().to_uppercase().as_str() {
            "RAW" => MetricFormat::Raw,
            "PERCENTAGE" => MetricFormat::Percentage,
            _ => return Err(format!("in {text:?}, the format must be RAW or PERCENTAGE")),
        };
        let name = name.trim();
        if !(1..=Self::MAX_NAME_BYTES).contains(&name.len())
            || name.contains(|c: char| c.is_control() || "=,".contains(c))
        {
            return Err(format!(
                "{text:?} is not a valid metric; give one name of up to {} bytes, as the log has \
                 it before the value, such as \"loss\" or \"accuracy:PERCENTAGE\"",
                Self::MAX_NAME_BYTES
            ));
        }
        Ok(Self(LogMetric { name: name.to_owned(), format }))
    }
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Variable(pub String);

impl FromStr for Variable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !is_variable_name(text) {
            return Err(format!(
                "{text:?} is not a valid variable name; use letters, digits and _, no digit first, \
                 and none that a shell reserves"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

/// The project's folder, or a path below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ProjectPath(pub PathBuf);

impl FromStr for ProjectPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path: PathBuf =
            Path::new(text).components().filter(|part| *part != Component::CurDir).collect();
        let is_below =
            path.components().all(|part| matches!(part, Component::Normal(name) if name != "~"));
        if !is_below || text.is_empty() {
            return Err(format!(
                "{text:?} is not a path below the project's folder, such as \"out/model\""
            ));
        }
        Ok(Self(if path.as_os_str().is_empty() { ".".into() } else { path }))
    }
}

/// Parses `KEY=VALUE`. The value is read as JSON if it is valid JSON, and otherwise as text.
pub fn parse_setting(text: &str) -> Result<(String, Value), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

/// Parses `NAME=VALUE`, which sets an environment variable.
pub fn parse_assignment(text: &str) -> Result<(Variable, Text), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.parse()?, Text(value.to_owned())))
}
