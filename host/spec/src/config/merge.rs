//! The ways in which a flag or a role's key changes a job's key. None of them changes the key if
//! no value was given.

use super::compound::{Command, Many};

pub fn replace<T, Given: Clone + Into<T>>(key: &mut Option<T>, given: &Option<Given>) {
    if let Some(value) = given {
        *key = Some(value.clone().into());
    }
}

/// Replaces a list, even with an empty one.
pub fn replace_whole<T: Clone>(key: &mut Many<T>, given: &Option<Many<T>>) {
    if let Some(list) = given {
        key.clone_from(list);
    }
}

/// Replaces a list with the values of a repeated flag.
pub fn replace_list<T: Clone>(key: &mut Many<T>, given: &[T]) {
    if !given.is_empty() {
        key.0 = given.to_vec();
    }
}

pub fn replace_with_shell(key: &mut Option<Command>, given: &Option<String>) {
    replace(key, &given.clone().map(Command::Shell));
}

pub fn append<T: Clone>(key: &mut Many<T>, given: &[T]) {
    key.0.extend_from_slice(given);
}

/// Appends to a list for which "unset" and "empty" mean different things.
pub fn append_to_optional<T: Clone>(key: &mut Option<Many<T>>, given: &[T]) {
    if !given.is_empty() {
        append(key.get_or_insert_default(), given);
    }
}

/// Adds entries to a table. They replace the entries that have the same names.
pub fn insert_entries<Entry: Clone>(key: &mut impl Extend<Entry>, given: &[Entry]) {
    key.extend(given.iter().cloned());
}
