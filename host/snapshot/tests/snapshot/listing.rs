use std::{collections::BTreeSet, fs, path::Path};

use schedhost_snapshot::{Error, list};

use crate::{Bench, at, set_mtime, write};

#[test]
fn a_data_set_is_listed_whole_and_through_links() {
    let bench = Bench::new();
    bench.write(".gitignore", "*");
    bench.write("a.b", "12");
    write(&bench.beside("shards/1"), "123");
    bench.link("a", "../shards");
    let listing = list(&bench.project).unwrap();
    assert!(!listing.is_file);
    let expected = [(".gitignore", 1), ("a.b", 2), ("a/1", 3)];
    assert!(listing.files().eq(expected.map(|(name, size)| (Path::new(name), size))));
    assert!(listing.folders().eq([Path::new("a")]));

    bench.link("one", "a.b");
    let single = list(&bench.project.join("one")).unwrap();
    assert!(single.is_file);
    assert!(single.files().eq([(Path::new(""), 2)]));
}

#[test]
fn the_id_follows_names_sizes_and_times() {
    let bench = Bench::new();
    let id = |&(name, contents, mtime): &(&str, &str, u64)| {
        bench.write(name, contents);
        set_mtime(&bench.project.join(name), at(mtime));
        let id = list(&bench.project).unwrap().id();
        fs::remove_file(bench.project.join(name)).unwrap();
        id
    };
    let versions = [("a", "1", 1), ("b", "1", 1), ("a", "12", 1), ("a", "1", 2)];
    assert_eq!(BTreeSet::from_iter(versions.iter().map(id)).len(), versions.len());
    bench.write("a", "1");
    assert_eq!(list(&bench.project).unwrap().id(), list(&bench.project).unwrap().id());
}

#[test]
fn loops_and_broken_links_are_named() {
    let bench = Bench::new();
    bench.link("loop", ".");
    assert!(matches!(list(&bench.project), Err(Error::Loop(link)) if link.ends_with("loop")));
    bench.link("broken", "absent");
    let message = list(&bench.project).unwrap_err().to_string();
    assert!(message.contains("follow the link") && message.contains("broken"), "{message}");
}
