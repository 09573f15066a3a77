//! The interfaces, as their readers meet them.

use schedhost_sandbox::WIT_VERSION;
use wit_parser::{Docs, Resolve, TypeDefKind};

fn resolve() -> Resolve {
    let mut resolve = Resolve::new();
    resolve.push_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../wit")).unwrap();
    resolve
}

/// Each item's name and its docs.
fn items(resolve: &Resolve) -> Vec<(String, &Docs)> {
    let mut items = Vec::new();
    items.extend(resolve.packages.iter().map(|(_, it)| (it.name.to_string(), &it.docs)));
    items.extend(resolve.worlds.iter().map(|(_, it)| (it.name.clone(), &it.docs)));
    for (_, interface) in &resolve.interfaces {
        let owner = interface.name.clone().unwrap();
        let functions = interface.functions.iter();
        items.extend(functions.map(|(name, it)| (format!("{owner}.{name}"), &it.docs)));
        for (name, &id) in &interface.types {
            let definition = &resolve.types[id];
            let parts: Vec<_> = match &definition.kind {
                // It is only used here, and has its docs where it is defined.
                TypeDefKind::Type(wit_parser::Type::Id(from))
                    if resolve.types[*from].name.is_some()
                        && resolve.types[*from].owner != definition.owner =>
                {
                    continue;
                }
                TypeDefKind::Record(it) => it.fields.iter().map(|f| (&f.name, &f.docs)).collect(),
                TypeDefKind::Variant(it) => it.cases.iter().map(|c| (&c.name, &c.docs)).collect(),
                TypeDefKind::Enum(it) => it.cases.iter().map(|c| (&c.name, &c.docs)).collect(),
                TypeDefKind::Flags(it) => it.flags.iter().map(|f| (&f.name, &f.docs)).collect(),
                _ => Vec::new(),
            };
            items.push((format!("{owner}.{name}"), &definition.docs));
            items
                .extend(parts.iter().map(|&(part, docs)| (format!("{owner}.{name}.{part}"), docs)));
        }
        items.push((owner, &interface.docs));
    }
    items
}

#[test]
fn every_item_is_documented() {
    let resolve = resolve();
    let items = items(&resolve);
    assert!(items.iter().any(|(name, _)| name == "placement.job.priority"));
    let bare = items.iter().filter(|(_, docs)| docs.contents.is_none()).map(|(name, _)| name);
    assert_eq!(bare.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_host_names_the_version_that_it_has() {
    let packages: Vec<_> = resolve().packages.iter().map(|(_, it)| it.name.to_string()).collect();
    assert_eq!(packages, [format!("schedhost:plugin@{WIT_VERSION}")]);
}
