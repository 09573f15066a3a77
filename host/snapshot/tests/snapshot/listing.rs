use std::{collections::BTreeSet, fs, path::PathBuf};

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
    assert_eq!(listing.files, [(".gitignore".into(), 1), ("a/1".into(), 3), ("a.b".into(), 2)]);

    bench.link("one", "a.b");
    let single = list(&bench.project.join("one")).unwrap();
    assert!(single.is_file);
    assert_eq!(single.files, [(PathBuf::new(), 2)]);
}

#[test]
fn the_id_follows_names_sizes_and_times() {
    let bench = Bench::new();
    let id = |&(name, contents, mtime): &(&str, &str, u64)| {
        bench.write(name, contents);
        set_mtime(&bench.project.join(name), at(mtime));
        let id = list(&bench.project).unwrap().id;
        fs::remove_file(bench.project.join(name)).unwrap();
        id
    };
    let versions = [("a", "1", 1), ("b", "1", 1), ("a", "12", 1), ("a", "1", 2)];
    assert_eq!(BTreeSet::from_iter(versions.iter().map(id)).len(), versions.len());
    assert_eq!(id(&versions[0]), id(&versions[0]));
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
