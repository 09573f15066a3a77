//! Generates the JSON Schema and the tables of the config's reference page, and checks that the
//! committed files match. `cargo xtask docs` rewrites them.

use std::fs;

use expect_test::expect_file;
use itertools::Itertools;
use regex::{Captures, Regex};
use schedhost_spec::config::{Config, KEY_GROUPS, KeyGroup, ROLE_ONLY_KEYS};
use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference");

#[test]
fn the_schema_is_current() {
    // An editor shows the descriptions far from the docs, where their links would lead nowhere.
    let link = Regex::new(r"\[([^\]]+)\]\([^)]+\)").unwrap();
    let remove_links = move |schema: &mut Schema| {
        if let Some(Value::String(text)) = schema.get_mut("description") {
            *text = link.replace_all(&text.replace('\n', " "), "$1").into_owned();
        }
    };
    // Draft 7 is the latest that the common TOML editors support.
    let mut schema =
        schema(SchemaSettings::draft07().with_transform(RecursiveTransform(remove_links)));
    // Another crate's features can make JSON maps keep their order, which must not change the file.
    schema.sort_all_objects();
    expect_file![format!("{FOLDER}/schedhost.schema.json")].assert_eq(&format!("{schema:#}\n"));
}

/// The page's prose is written by hand. Each table stands between `<!-- keys: NAME -->` and
/// `<!-- end -->`, where NAME is a type of the schema or a group of job keys.
#[test]
fn the_page_is_current() {
    let path = format!("{FOLDER}/configuration.md");
    let page = fs::read_to_string(&path).unwrap();
    let tables = tables();
    let region = Regex::new(r"(?s)<!-- keys: ([\w ]+) -->.*?<!-- end -->").unwrap();
    let on_page = region.captures_iter(&page).map(|found| found[1].to_owned());
    assert_eq!(
        on_page.sorted().collect_vec(),
        tables.iter().map(|(name, _)| name.clone()).sorted().collect_vec(),
        "each table needs one place on the page"
    );
    let current = region.replace_all(&page, |found: &Captures| {
        let (name, table) = tables.iter().find(|(name, _)| *name == found[1]).unwrap();
        format!("<!-- keys: {name} -->\n\n{table}\n<!-- end -->")
    });
    expect_file![path].assert_eq(&current);
}

fn schema(settings: SchemaSettings) -> Value {
    settings.into_generator().into_root_schema_for::<Config>().to_value()
}

/// Returns the name and the Markdown of every table of keys.
fn tables() -> Vec<(String, String)> {
    let root = schema(SchemaSettings::draft07());
    let types = &root["definitions"];
    let mut tables = vec![("Config".to_owned(), plain_table(&root))];
    for (name, definition) in types.as_object().unwrap() {
        if definition["type"] == "object" && !["Job", "Role"].contains(&name.as_str()) {
            tables.push((name.clone(), plain_table(definition)));
        }
    }
    for group in KEY_GROUPS {
        tables.push((group.heading.to_owned(), job_table(group, types)));
    }
    let role_keys = &types["Role"]["properties"];
    let rows = ROLE_ONLY_KEYS.iter().map(|key| row(key.name, &role_keys[key.name], key.default));
    tables.push(("Role".to_owned(), table(&[], rows)));
    tables
}

fn plain_table(definition: &Value) -> String {
    let keys = definition["properties"].as_object().unwrap().iter();
    let rows = keys.sorted_by_key(|(name, _)| *name).map(|(name, key)| {
        let default = match &key["default"] {
            Value::Null | Value::Array(_) | Value::Object(_) => String::new(),
            default => default.to_string(),
        };
        row(name, key, &default)
    });
    table(&[], rows)
}

fn job_table(group: &KeyGroup, types: &Value) -> String {
    let command = (group.add_flags)(clap::Command::new("run"));
    let rows = group.keys.iter().sorted_by_key(|key| key.name).map(|key| {
        let argument = command.get_arguments().find(|argument| argument.get_id() == key.name);
        let flag = argument.and_then(clap::Arg::get_long).map(|long| format!("`--{long}`"));
        let is_in_role = types["Role"]["properties"].get(key.name).is_some();
        let mut row = row(key.name, &types["Job"]["properties"][key.name], key.default);
        row.push(flag.unwrap_or_default());
        row.push(if is_in_role { "yes" } else { "" }.into());
        row
    });
    table(&["Flag", "In a role"], rows)
}

fn table(more_columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let columns = [&["Key", "Type", "Default", "Meaning"], more_columns].concat();
    let rows = rows.map(|cells| format!("| {} |\n", cells.join(" | "))).join("");
    format!("| {} |\n|{}\n{rows}", columns.join(" | "), "---|".repeat(columns.len()))
}

fn row(name: &str, key: &Value, default: &str) -> Vec<String> {
    let meaning = key["description"].as_str().unwrap_or_else(|| panic!("describe `{name}`"));
    let default = if default.is_empty() { String::new() } else { format!("`{default}`") };
    vec![format!("`{name}`"), type_of(key), default, meaning.replace('\n', " ")]
}

/// Returns the page's word for the type of a key.
fn type_of(key: &Value) -> String {
    // An optional value is a choice between its type and null, in that order.
    let candidates = ["/anyOf/0/$ref", "/allOf/0/$ref", "/$ref", "/type/0", "/type"];
    let name = candidates.iter().find_map(|pointer| key.pointer(pointer)?.as_str());
    let word = match name.map(|name| name.trim_start_matches("#/definitions/")) {
        None => "several",
        Some(name) if name.ends_with("List") || name == "array" => "list",
        Some("Period") => "time",
        Some("Memory") => "size",
        Some("Dollars") => "dollars",
        Some("ProjectPath") => "path",
        Some("Command") => "string or list",
        Some("Nodes") => "integer or table",
        Some("Gpus") => "number or string",
        Some("Amount") => "number",
        Some("Compress" | "LossRule" | "Outer" | "Variable") => "string",
        Some("Budget" | "CredentialTable" | "Job" | "Policy" | "object") => "table",
        Some(name @ ("boolean" | "integer" | "string")) => name,
        Some(name) => panic!("give the type {name} a word"),
    };
    word.to_owned()
}
