//! Sweeps: the points of a `matrix`, and filling their values into text.

use indexmap::IndexMap;
use itertools::Itertools;
use schedhost_fleet::command_line;
use serde_json::{Map, Value};

use crate::config::values::Text;

pub const MAX_JOBS: usize = 10_000;

/// One value for each key, in the file's order.
#[derive(Default)]
pub struct Point<'a>(Vec<(&'a str, &'a toml::Value, String)>);

/// The last key varies fastest. An empty matrix has one point.
pub fn points(matrix: &IndexMap<String, Vec<toml::Value>>) -> Result<Vec<Point<'_>>, String> {
    if let Some((key, _)) = matrix.iter().find(|(_, values)| values.is_empty()) {
        return Err(format!("`{key}` has no values, so there would be no job"));
    }
    let count = matrix.values().fold(1usize, |count, values| count.saturating_mul(values.len()));
    if count > MAX_JOBS {
        return Err(format!(
            "this makes {count} jobs, and the limit is {MAX_JOBS}; split the sweep"
        ));
    }
    let axes = matrix.iter().map(|(key, values)| {
        values
            .iter()
            .map(|value| Ok((key.as_str(), value, Text::try_from(value.clone())?.0)))
            .try_collect()
    });
    let axes: Vec<Vec<_>> = axes.collect::<Result<_, String>>()?;
    Ok(axes.into_iter().multi_cartesian_product().map(Point).collect())
}

impl Point<'_> {
    pub fn name(&self, entry: &str) -> String {
        match self.0.iter().map(|(key, _, text)| format!("{key}={text}")).join(",") {
            values if values.is_empty() => entry.to_owned(),
            values => format!("{entry}[{}]", values.replace(char::is_control, " ")),
        }
    }

    pub fn values(&self) -> Map<String, Value> {
        let json = |value: &toml::Value, text: &str| match value {
            toml::Value::Integer(number) => Value::from(*number),
            toml::Value::Float(number) if number.is_finite() => Value::from(*number),
            toml::Value::Boolean(truth) => Value::from(*truth),
            _ => Value::from(text),
        };
        self.0.iter().map(|(key, value, text)| ((*key).to_owned(), json(value, text))).collect()
    }

    /// Replaces each `{key}`. Other braces, and braces within a value, stay as they are.
    pub fn fill(&self, template: &str) -> String {
        self.replace(template, |_, value| Some(value.to_owned()))
    }

    /// The same in each string of a table. A `{key}` that stands alone keeps its value's type.
    pub fn fill_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                let key = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
                let whole = key.and_then(|key| self.values().remove(key));
                *value = whole.unwrap_or_else(|| self.fill(text).into());
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.fill_json(item)),
            Value::Object(table) => table.values_mut().for_each(|item| self.fill_json(item)),
            _ => {}
        }
    }

    /// The same in a shell command, where a value stays text, within quotes or outside them.
    pub fn fill_shell(&self, template: &str) -> String {
        self.replace(template, |before, value| {
            let word = command_line([value]);
            match open_quote(before) {
                Some('\'') if word != value => Some(format!("'{word}'")),
                // `${key}` is the shell's own.
                None | Some('"') if before.ends_with('$') => None,
                Some('"') if word != value => Some(format!("\"{word}\"")),
                _ => Some(word),
            }
        })
    }

    fn replace(&self, template: &str, render: impl Fn(&str, &str) -> Option<String>) -> String {
        let (mut filled, mut done) = (String::new(), 0);
        for (start, _) in template.match_indices('{') {
            if let Some((key, _)) = template[start + 1..].split_once('}')
                && let Some((_, _, value)) = self.0.iter().find(|(known, ..)| *known == key)
                && start >= done
                && let Some(text) = render(&template[..start], value)
            {
                filled += &template[done..start];
                filled += &text;
                done = start + key.len() + 2;
            }
        }
        filled + &template[done..]
    }
}

/// The quote that is open at the end of some shell text.
fn open_quote(text: &str) -> Option<char> {
    let (mut open, mut chars) = (None, text.chars());
    while let Some(c) = chars.next() {
        match (open, c) {
            (None | Some('"'), '\\') => drop(chars.next()),
            (None, '\'' | '"') => open = Some(c),
            (Some(quote), _) if quote == c => open = None,
            _ => {}
        }
    }
    open
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_value_stays_text_wherever_it_stands_in_a_shell_command() {
        let value = "a b'c\"d $HOME `id` \\ {v}";
        let matrix = IndexMap::from([("v".to_owned(), vec![value.into()])]);
        let line = points(&matrix).unwrap()[0]
            .fill_shell(r#"v=own; printf '%s|' {v} '<{v}>' "<{v}>" ${v} {w}"#);
        let output = Command::new("sh").args(["-c", &line]).output().unwrap().stdout;
        assert_eq!(
            String::from_utf8(output).unwrap(),
            format!("{value}|<{value}>|<{value}>|own|{{w}}|")
        );
    }
}
