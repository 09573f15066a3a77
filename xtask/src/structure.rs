//! Checks how the files of each crate depend on each other: they import each other in no circle,
//! and a type's methods are in the file that defines the type.

mod source;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use itertools::Itertools;
use source::{ModulePath, Source};

use crate::tools;

/// How many imports a name is followed through. Glob imports can lead in a circle.
const MAX_IMPORT_DEPTH: usize = 8;

pub fn check() -> Result<()> {
    let mut problems = Vec::new();
    for entry in ignore::WalkBuilder::new(tools::root()).require_git(false).build() {
        let path = entry?.into_path();
        let is_crate_root = path.ends_with("src/lib.rs") || path.ends_with("src/main.rs");
        if is_crate_root && !path.starts_with(tools::root().join("tests/released")) {
            problems.extend(Crate::load(&path)?.problems());
        }
    }
    ensure!(problems.is_empty(), "the crates' structure has problems:\n{}", problems.join("\n"));
    Ok(())
}

/// The source files of one crate, by module path.
struct Crate {
    files: BTreeMap<ModulePath, Source>,
}

/// For each file, the files that it imports from, and the names that it imports from each.
type Imports<'a> = BTreeMap<&'a ModulePath, BTreeMap<&'a ModulePath, BTreeSet<&'a String>>>;

/// What a path refers to.
enum Target {
    Module(ModulePath),
    /// An item, with the module of the file that defines it.
    Item(ModulePath),
}

impl Crate {
    fn load(root: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        let mut pending = vec![(ModulePath::new(), root.to_owned())];
        while let Some((module, file)) = pending.pop() {
            let source = Source::read(file)?;
            for name in &source.submodules {
                let mut submodule = module.clone();
                submodule.push(name.clone());
                if let Some(file) = find_module_file(root, &submodule) {
                    pending.push((submodule, file));
                }
            }
            files.insert(module, source);
        }
        Ok(Self { files })
    }

    fn problems(&self) -> Vec<String> {
        let mut problems = self.circular_imports();
        problems.extend(self.misplaced_methods());
        problems
    }

    /// Returns each import that is part of a circle.
    fn circular_imports(&self) -> Vec<String> {
        let imports: Imports =
            self.files.keys().map(|module| (module, self.imports_of(module))).collect();
        let mut problems = Vec::new();
        for (from, imported) in &imports {
            for (to, names) in imported.iter().filter(|(to, _)| leads_to(&imports, to, from)) {
                let from = self.display(from);
                let to = self.display(to);
                let names = names.iter().join(", ");
                problems.push(format!("{from} imports {to} ({names}), which leads back to it."));
            }
        }
        problems
    }

    fn imports_of(&self, module: &ModulePath) -> BTreeMap<&ModulePath, BTreeSet<&String>> {
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for path in self.files[module].used_paths() {
            if let Some(other) = self.defining_module(module, path).filter(|other| *other != module)
            {
                imports.entry(other).or_default().extend(path.last());
            }
        }
        imports
    }

    fn misplaced_methods(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (module, source) in &self.files {
            for path in &source.implemented_types {
                let Some(home) = self.defining_module(module, path) else { continue };
                // A type that a macro generates, such as a WIT binding, has no file of its own.
                let is_written = path.last().is_some_and(|n| self.files[home].items.contains(n));
                if home != module && is_written {
                    let file = self.display(module);
                    let name = path.join("::");
                    let home = self.display(home);
                    problems.push(format!("{file} has methods of {name}, which {home} defines."));
                }
            }
        }
        problems
    }

    /// Returns the module of the file that defines the item, if that file is in this crate.
    fn defining_module(&self, from: &ModulePath, path: &[String]) -> Option<&ModulePath> {
        match self.resolve(from, path, MAX_IMPORT_DEPTH)? {
            Target::Item(module) => self.files.get_key_value(&module).map(|(module, _)| module),
            Target::Module(_) => None,
        }
    }

    fn resolve(&self, from: &ModulePath, path: &[String], depth: usize) -> Option<Target> {
        let mut module = from.clone();
        for name in path {
            match name.as_str() {
                "crate" => module.clear(),
                "self" => {}
                "super" => {
                    module.pop();
                }
                _ => match self.look_up(&module, name, depth)? {
                    Target::Module(inner) => module = inner,
                    item => return Some(item),
                },
            }
        }
        Some(Target::Module(module))
    }

    fn look_up(&self, module: &ModulePath, name: &String, depth: usize) -> Option<Target> {
        let source = self.files.get(module)?;
        let depth = depth.checked_sub(1)?;
        if source.submodules.contains(name) {
            let mut submodule = module.clone();
            submodule.push(name.clone());
            return Some(Target::Module(submodule));
        }
        if source.items.contains(name) {
            return Some(Target::Item(module.clone()));
        }
        if let Some(import) = source.imports.get(name) {
            return self.resolve(module, &import.path, depth);
        }
        source.glob_imports.iter().find_map(|glob| match self.resolve(module, glob, depth)? {
            Target::Module(other) => self.look_up(&other, name, depth),
            Target::Item(_) => None,
        })
    }

    fn display(&self, module: &ModulePath) -> String {
        let file = &self.files[module].file;
        file.strip_prefix(tools::root()).unwrap_or(file).display().to_string()
    }
}

fn leads_to(imports: &Imports, start: &ModulePath, goal: &ModulePath) -> bool {
    let mut reached = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(module) = pending.pop() {
        if reached.insert(module) {
            pending.extend(imports[module].keys());
        }
    }
    reached.contains(goal)
}

fn find_module_file(crate_root: &Path, module: &ModulePath) -> Option<PathBuf> {
    let stem = crate_root.with_file_name(module.join("/"));
    [stem.with_extension("rs"), stem.join("mod.rs")].into_iter().find(|file| file.is_file())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn problems(files: &[(&str, &str)]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Crate::load(&folder.path().join("lib.rs")).unwrap().problems()
    }

    const ROOT: (&str, &str) = ("lib.rs", "mod a; mod b; pub use a::A; pub use b::B;");

    #[test]
    fn a_circle_is_found_through_reexports_and_full_paths() {
        let a = ("a.rs", "use crate::B; pub struct A(Box<B>);");
        let b = ("b.rs", "pub struct B(Option<super::a::A>);");
        let problems = problems(&[ROOT, a, b]);
        assert_eq!(problems.len(), 2);
        assert!(problems[0].contains("b.rs (B)"));
        assert!(problems[1].contains("a.rs (A)"));
    }

    #[test]
    fn reexports_and_tests_make_no_circle() {
        let a = ("a.rs", "use crate::B; pub struct A(B);");
        let b = ("b.rs", "pub struct B; #[cfg(test)] mod tests { use crate::A; }");
        assert_eq!(problems(&[ROOT, a, b]), Vec::<String>::new());
    }

    #[test]
    fn methods_in_another_file_are_found() {
        let a = ("a.rs", "use crate::B; pub struct A; impl B {} impl Copy for B {}");
        let problems = problems(&[ROOT, a, ("b.rs", "pub struct B;")]);
        assert_eq!(problems.len(), 1);
        assert!(problems[0].contains("a.rs has methods of B"));
    }
}
