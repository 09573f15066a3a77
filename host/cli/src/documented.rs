//! Reads the defaults that the config's reference states, so that tests can compare them with the
//! real ones.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const SCHEMA: &str = include_str!("../../../docs/reference/schedhost.schema.json");

/// Returns the schema's table `name`, with every key set to its documented default.
pub fn defaults<T: DeserializeOwned>(name: &str) -> T {
    let schema: Value = serde_json::from_str(SCHEMA).unwrap();
    let keys = schema["definitions"][name]["properties"].as_object().unwrap();
    let defaults = keys.iter().map(|(name, key)| (name.clone(), key["default"].clone()));
    let table: Map<_, _> = defaults.filter(|(_, default)| !default.is_null()).collect();
    serde_json::from_value(table.into()).unwrap()
}
