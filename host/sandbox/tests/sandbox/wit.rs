//! Tests of the documentation and the version of the WIT interfaces.

use schedhost_sandbox::WIT_VERSION;
use wit_parser::{Docs, Resolve, TypeDefKind};

fn resolve() -> Resolve {
    let mut resolve = Resolve::new();
    resolve.push_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../wit")).unwrap();
    resolve
}

/// Returns the name and the docs of each item.
fn items(resolve: &Resolve) -> Vec<(String, &Docs)> {
    let mut items = Vec::new();
    items.extend(resolve.packages.iter().map(|(_, item)| (item.name.to_string(), &item.docs)));
    items.extend(resolve.worlds.iter().map(|(_, item)| (item.name.clone(), &item.docs)));
    for (_, interface) in &resolve.interfaces {
        let owner = interface.name.clone().unwrap();
        let functions = interface.functions.iter();
        items.extend(functions.map(|(name, item)| (format!("{owner}.{name}"), &item.docs)));
        for (name, &id) in &interface.types {
            let definition = &resolve.types[id];
            let parts: Vec<_> = match &definition.kind {
                // This type is only imported here, and is documented where it is defined.
                TypeDefKind::Type(wit_parser::Type::Id(from))
                    if resolve.types[*from].name.is_some()
                        && resolve.types[*from].owner != definition.owner =>
                {
                    continue;
                }
                TypeDefKind::Record(item) => {
                    item.fields.iter().map(|f| (&f.name, &f.docs)).collect()
                }
                TypeDefKind::Variant(item) => {
                    item.cases.iter().map(|c| (&c.name, &c.docs)).collect()
                }
                TypeDefKind::Enum(item) => item.cases.iter().map(|c| (&c.name, &c.docs)).collect(),
                TypeDefKind::Flags(item) => item.flags.iter().map(|f| (&f.name, &f.docs)).collect(),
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
    let undocumented =
        items.iter().filter(|(_, docs)| docs.contents.is_none()).map(|(name, _)| name);
    assert_eq!(undocumented.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_hosts_wit_version_matches_the_wit_package() {
    let packages: Vec<_> =
        resolve().packages.iter().map(|(_, item)| item.name.to_string()).collect();
    assert_eq!(packages, [format!("schedhost:plugin@{WIT_VERSION}")]);
}
