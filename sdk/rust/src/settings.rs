//! Parses and lists a plugin's settings, using its `Deserialize` implementation.

use serde::{
    Deserializer,
    de::{self, DeserializeOwned, Visitor, value::Error},
    forward_to_deserialize_any,
};

/// Reads settings from a JSON object as the host's call does, so an error names the setting.
pub fn parse_settings<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    // The JSON is parsed to a value first, so that an error cites no line of JSON that the user
    // never wrote.
    let value: serde_json::Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// Returns the field names of the struct that `_new` takes. serde reports none for an enum, or for
/// a struct with a flattened field.
pub fn setting_names<T: DeserializeOwned, State>(_new: impl FnOnce(T) -> State) -> Vec<String> {
    let mut names: &[&str] = &[];
    T::deserialize(FieldNameRecorder(&mut names)).ok();
    names.iter().map(|&name| name.to_owned()).collect()
}

/// A deserializer that records the field names that it is asked for, and then fails.
struct FieldNameRecorder<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for FieldNameRecorder<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(de::Error::custom("this deserializer only records field names"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = fields;
        self.deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
    struct Settings {
        max_jobs: u32,
        #[serde(rename = "for")]
        team: String,
        #[serde(skip)]
        state: u32,
    }

    #[test]
    fn names_are_those_that_a_user_writes() {
        assert_eq!(setting_names(|settings: Settings| settings), ["max-jobs", "for"]);
        assert!(setting_names(|table: serde_json::Value| table).is_empty());
    }

    #[test]
    fn an_error_names_the_setting_and_no_line() {
        let error = parse_settings::<Settings>(r#"{"max-jobs": "many"}"#).unwrap_err();
        assert_eq!(error, r#"max-jobs: invalid type: string "many", expected u32"#);
    }
}
