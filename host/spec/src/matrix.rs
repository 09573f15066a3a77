//! Expands a sweep's `matrix` into points, and fills their values into text.

use itertools::Itertools;
use schedhost_fleet::command_line;
use serde_json::{Map, Value};

use crate::config::{Matrix, MatrixValue, values::Text};

const MAX_JOBS: usize = 10_000;
const MAX_KEYS: usize = 100;

/// One value for each key, in the file's order.
#[derive(Default)]
pub struct Point<'a>(Vec<(&'a str, &'a toml::Value, String)>);

/// Returns how many jobs the matrix makes, and checks it against the limits.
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

/// Estimates the total size of `template` over all jobs of the sweep, without making the jobs.
pub fn filled_bytes(matrix: &Matrix, template: &str) -> Result<u64, String> {
    let jobs = count(matrix)? as u64;
    let filling = |(key, values): (&String, &Vec<MatrixValue>)| {
        // Each job also has the key and its value in its name and its record.
        let uses = 2 + template.matches(&format!("{{{key}}}")).count() as u64;
        let bytes = values.iter().map(|value| key.len() + value.0.to_string().len()).sum::<usize>();
        uses * bytes as u64 * (jobs / values.len() as u64)
    };
    Ok(jobs * template.len() as u64 + matrix.iter().map(filling).sum::<u64>())
}

/// Returns every combination of values. The last key varies fastest, and an empty matrix has one
/// point.
pub fn points(matrix: &Matrix) -> Result<Vec<Point<'_>>, String> {
    count(matrix)?;
    let axes = matrix.iter().map(|(key, values)| {
        values
            .iter()
            .map(|MatrixValue(value)| Ok((key.as_str(), value, Text::try_from(value.clone())?.0)))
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

    /// Replaces each `{key}`. `${key}`, other braces, and braces within a value stay as they are.
    pub fn fill(&self, template: &str) -> String {
        self.replace(template, |_, value| value.to_owned())
    }

    /// Fills in each string of a JSON value. A `{key}` that stands alone keeps its value's type.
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

    /// Fills in a shell command. Each value is quoted to stay literal, within quotes or outside
    /// them.
    pub fn fill_shell(&self, template: &str) -> String {
        let mut open = None;
        let mut seen = 0;
        self.replace(template, |before, value| {
            open = open_quote(open, &before[seen..]);
            seen = before.len();
            let word = command_line([value]);
            match open {
                Some('\'') if word != value => format!("'{word}'"),
                Some('"') if word != value => format!("\"{word}\""),
                _ => word,
            }
        })
    }

    fn replace(&self, template: &str, mut render: impl FnMut(&str, &str) -> String) -> String {
        let mut filled = String::new();
        let mut done = 0;
        for start in opening_braces(template) {
            let is_here = |key: &str| {
                template[start + 1..].strip_prefix(key).is_some_and(|rest| rest.starts_with('}'))
            };
            if let Some((key, _, value)) = self.0.iter().find(|(key, ..)| is_here(key))
                && start >= done
            {
                filled += &template[done..start];
                filled += &render(&template[..start], value);
                done = start + key.len() + 2;
            }
        }
        filled + &template[done..]
    }
}

/// Returns the offsets at which a placeholder may begin. `${...}` is skipped, because it belongs to
/// the shell, to Hydra or to some other program.
fn opening_braces(template: &str) -> impl Iterator<Item = usize> {
    let braces = template.match_indices('{').map(|(start, _)| start);
    braces.filter(|&start| !template[..start].ends_with('$'))
}

/// Returns the text between each pair of braces that could be a placeholder.
fn placeholder_names(template: &str) -> impl Iterator<Item = &str> {
    opening_braces(template).filter_map(|start| {
        let rest = &template[start + 1..];
        let (name, after) = rest.split_at(rest.find(['{', '}'])?);
        after.starts_with('}').then_some(name)
    })
}

/// Returns warnings about placeholders that are nearly keys, and about keys that no template uses.
/// A key that is only in `paths` changes nothing about what the jobs do, so it counts as unused.
pub fn mistakes(matrix: &Matrix, templates: &[String], paths: &[String]) -> Vec<String> {
    let mut mistakes = Vec::new();
    let used = templates.iter().flat_map(|template| placeholder_names(template)).collect_vec();
    let all = used.iter().copied().chain(paths.iter().flat_map(|path| placeholder_names(path)));
    for name in all.unique().filter(|name| !matrix.contains_key(*name)) {
        if let Some(key) = matrix.keys().find(|key| is_near_miss(name, key)) {
            let name = schedhost_core::one_line(name, 100);
            mistakes.push(format!(
                "{{{name}}} is not a key of `matrix`, so it stays as it is; did you mean {{{key}}}?"
            ));
        }
    }
    for key in matrix.keys().filter(|key| !used.contains(&key.as_str())) {
        let mut mistake = format!(
            "{{{key}}} is not used in the command, `env`, `nodes`, `params` or `resume_args`"
        );
        if templates.iter().any(|template| template.contains(&format!("${{{key}}}"))) {
            mistake += &format!("; ${{{key}}} is left for the shell or the program to fill");
        }
        mistakes.push(mistake);
    }
    mistakes
}

/// Returns whether `name` differs from `key` only by case, punctuation, a format such as `:.3f` or
/// a typo.
fn is_near_miss(name: &str, key: &str) -> bool {
    let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    // Braces around quotes or commas are JSON, a Python set or a shell's list.
    if name.contains(['"', '\'', ',', '$']) || name.len() > 2 * key.len() + 20 {
        return false;
    }
    let name = name.split([':', '!']).next().unwrap_or(name);
    let name = letters(name.trim().trim_start_matches("matrix."));
    let key = letters(key);
    let typos = match name.len().min(key.len()) {
        0 => return false,
        1 => 0,
        2..6 => 1,
        _ => 2,
    };
    strsim::damerau_levenshtein(&name, &key) <= typos
}

fn json(value: &toml::Value, text: &str) -> Value {
    match value {
        toml::Value::Integer(number) => Value::from(*number),
        toml::Value::Float(number) if number.is_finite() => Value::from(*number),
        toml::Value::Boolean(flag) => Value::from(*flag),
        _ => Value::from(text),
    }
}

/// Returns the quote that is open at the end of some shell text, given the one open at its start.
fn open_quote(mut open: Option<char>, text: &str) -> Option<char> {
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (open, c) {
            (None | Some('"'), '\\') => {
                chars.next();
            }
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
        let matrix = Matrix::from([("v".to_owned(), vec![MatrixValue(value.into())])]);
        let line = points(&matrix).unwrap()[0]
            .fill_shell(r#"v=own; printf '%s|' {v} '<{v}>' "<{v}>" ${v} {w}"#);
        let output = Command::new("sh").args(["-c", &line]).output().unwrap().stdout;
        assert_eq!(
            String::from_utf8(output).unwrap(),
            format!("{value}|<{value}>|<{value}>|own|{{w}}|")
        );
    }
}
