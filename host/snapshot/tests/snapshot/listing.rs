//! Tests the listing of data sets.

use std::{collections::BTreeSet, fs, path::Path};

use schedhost_snapshot::{Error, list};

use crate::{Fixture, set_mtime, unix_time, write};

#[test]
fn a_data_set_is_listed_whole_and_through_links() {
    let fixture = Fixture::new();
    fixture.write(".gitignore", "*");
    fixture.write("a.b", "12");
    write(&fixture.sibling_path("shards/1"), "123");
    fixture.link("a", "../shards");
    let listing = list(&fixture.project).unwrap();
    assert!(!listing.is_file);
    let expected = [(".gitignore", 1), ("a.b", 2), ("a/1", 3)];
    assert!(listing.files().eq(expected.map(|(name, size)| (Path::new(name), size))));
    assert!(listing.folders().eq([Path::new("a")]));

    fixture.link("one", "a.b");
    let single = list(&fixture.project.join("one")).unwrap();
    assert!(single.is_file);
    assert!(single.files().eq([(Path::new(""), 2)]));
}

#[test]
fn the_id_depends_on_names_sizes_and_times() {
    let fixture = Fixture::new();
    let id = |&(name, contents, mtime): &(&str, &str, u64)| {
        fixture.write(name, contents);
        set_mtime(&fixture.project.join(name), unix_time(mtime));
        let id = list(&fixture.project).unwrap().id();
        fs::remove_file(fixture.project.join(name)).unwrap();
        id
    };
    let versions = [("a", "1", 1), ("b", "1", 1), ("a", "12", 1), ("a", "1", 2)];
    assert_eq!(BTreeSet::from_iter(versions.iter().map(id)).len(), versions.len());
    fixture.write("a", "1");
    assert_eq!(list(&fixture.project).unwrap().id(), list(&fixture.project).unwrap().id());
}

#[test]
fn errors_name_loops_and_broken_links() {
    let fixture = Fixture::new();
    fixture.link("loop", ".");
    assert!(matches!(list(&fixture.project), Err(Error::Loop(link)) if link.ends_with("loop")));
    fixture.link("broken", "absent");
    let message = list(&fixture.project).unwrap_err().to_string();
    assert!(message.contains("follow the link") && message.contains("broken"), "{message}");
}
