//! Refuses YAML that would take long to load, in one quick pass over its events.
//!
//! The loader's time grows with the square of the nesting, and it expands every alias.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser};

const MAX_DEPTH: usize = 64;
/// The most values that a file may have once its aliases are expanded.
const MAX_VALUES: u64 = 500_000;

/// Checks the depth and the expanded size of `text`. An error has the line number and the problem.
pub fn check(text: &str) -> Result<(), (usize, String)> {
    // Each open list or mapping has its anchor, and the number of values that came before it.
    let mut open: Vec<(usize, u64)> = Vec::new();
    let mut anchor_sizes = HashMap::new();
    let mut values = 0;
    let mut checked_chars = 0;
    for event in Parser::new_from_str(text) {
        let (event, span) = match event {
            Ok(event) => event,
            // The loader is more lenient than this parser, so it gets to decide if the unchecked
            // rest of the text cannot be slow to load.
            Err(_) if is_cheap_to_load(text.chars().skip(checked_chars)) => return Ok(()),
            Err(error) => {
                let cause = error.info();
                let problem =
                    format!("it is nested more than {MAX_DEPTH} deep, or is not YAML ({cause})");
                return Err((error.marker().line(), problem));
            }
        };
        match event {
            Event::SequenceStart(anchor, ..) | Event::MappingStart(anchor, ..) => {
                open.push((anchor, values));
                values += 1;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                if let Some((anchor, values_before)) = open.pop() {
                    anchor_sizes.insert(anchor, values - values_before);
                }
            }
            Event::Alias(anchor) if open.iter().any(|(outer, _)| *outer == anchor) => {
                return Err((span.start.line(), "an alias refers to what contains it".into()));
            }
            Event::Alias(anchor) => values += anchor_sizes.get(&anchor).unwrap_or(&1),
            Event::Scalar(..) => values += 1,
            _ => {}
        }
        if open.len() > MAX_DEPTH {
            return Err((span.start.line(), format!("it is nested more than {MAX_DEPTH} deep")));
        }
        if values > MAX_VALUES {
            let problem = format!("its aliases expand to more than {MAX_VALUES} values");
            return Err((span.start.line(), problem));
        }
        checked_chars = span.start.index();
    }
    Ok(())
}

/// Returns whether `text` has too few brackets and aliases to be slow to load.
fn is_cheap_to_load(text: impl Iterator<Item = char> + Clone) -> bool {
    let count = |marks: &str| text.clone().filter(|&c| marks.contains(c)).count();
    count("[{") <= MAX_DEPTH && count("*") <= 8
}
