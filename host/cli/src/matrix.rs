//! Sweeps: the points of a `matrix`, and filling their values into text.

use indexmap::IndexMap;
use itertools::Itertools;
use schedhost_fleet::command_line;
use serde_json::{Map, Value};

use crate::config::values::Text;

pub const MAX_JOBS: usize = 10_000;
const MAX_KEYS: usize = 100;

/// One value for each key, in the file's order.
#[derive(Default)]
pub struct Point<'a>(Vec<(&'a str, &'a toml::Value, String)>);

type Matrix = IndexMap<String, Vec<toml::Value>>;

/// How many jobs it makes.
fn count(matrix: &Matrix) -> Result<usize, String> {
    if matrix.len() > MAX_KEYS {
        return Err(format!("it can have at most {MAX_KEYS} keys; fix the others in `env`"));
    }
    if let Some((key, _)) = matrix.iter().find(|(_, values)| values.is_empty()) {
        return Err(format!("`{key}` has no values, so there would be no job"));
    }
    let count = matrix.values().fold(1usize, |count, values| count.saturating_mul(values.len()));
    if count > MAX_JOBS {
        return Err(format!(
            "this makes {count} jobs, and the limit is {MAX_JOBS}; split the sweep"
        ));
    }
    Ok(count)
}

/// About what `template` comes to in all the jobs together, found without making any.
pub fn filled_bytes(matrix: &Matrix, template: &str) -> Result<u64, String> {
    let jobs = count(matrix)? as u64;
    let filling = |(key, values): (&String, &Vec<toml::Value>)| {
        // Each job also has the key and its value in its name and its record.
        let uses = 2 + template.matches(&format!("{{{key}}}")).count() as u64;
        let bytes = values.iter().map(|value| key.len() + value.to_string().len()).sum::<usize>();
        uses * bytes as u64 * (jobs / values.len() as u64)
    };
    Ok(jobs * template.len() as u64 + matrix.iter().map(filling).sum::<u64>())
}

/// The last key varies fastest. An empty matrix has one point.
pub fn points(matrix: &Matrix) -> Result<Vec<Point<'_>>, String> {
    count(matrix)?;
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
                let whole = self.0.iter().find(|(known, ..)| Some(*known) == key);
                let whole = whole.map(|(_, value, text)| json(value, text));
                *value = whole.unwrap_or_else(|| self.fill(text).into());
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.fill_json(item)),
            Value::Object(table) => table.values_mut().for_each(|item| self.fill_json(item)),
            _ => {}
        }
    }

    /// The same in a shell command, where a value stays text, within quotes or outside them.
    pub fn fill_shell(&self, template: &str) -> String {
        let (mut open, mut seen) = (None, 0);
        self.replace(template, |before, value| {
            (open, seen) = (open_quote(open, &before[seen..]), before.len());
            let word = command_line([value]);
            match open {
                Some('\'') if word != value => Some(format!("'{word}'")),
                // `${key}` is the shell's own.
                None | Some('"') if before.ends_with('$') => None,
                Some('"') if word != value => Some(format!("\"{word}\"")),
                _ => Some(word),
            }
        })
    }

    fn replace(
        &self,
        template: &str,
        mut render: impl FnMut(&str, &str) -> Option<String>,
    ) -> String {
        let (mut filled, mut done) = (String::new(), 0);
        for (start, _) in template.match_indices('{') {
            let is_here = |key: &str| {
                template[start + 1..].strip_prefix(key).is_some_and(|rest| rest.starts_with('}'))
            };
            if let Some((key, _, value)) = self.0.iter().find(|(key, ..)| is_here(key))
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

fn json(value: &toml::Value, text: &str) -> Value {
    match value {
        toml::Value::Integer(number) => Value::from(*number),
        toml::Value::Float(number) if number.is_finite() => Value::from(*number),
        toml::Value::Boolean(truth) => Value::from(*truth),
        _ => Value::from(text),
    }
}

/// The quote that is open at the end of some shell text, given the one at its start.
fn open_quote(mut open: Option<char>, text: &str) -> Option<char> {
    let mut chars = text.chars();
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
