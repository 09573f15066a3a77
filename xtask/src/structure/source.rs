//! Reads the names that one Rust file defines, imports and uses. Test modules are left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use anyhow::{Context, Result};
use syn::{
    Attribute, Expr, Item, Token, Type, UseTree, Visibility,
    punctuated::Punctuated,
    visit::{self, Visit},
};

pub type ModulePath = Vec<String>;

#[derive(Default)]
pub struct Source {
    pub file: PathBuf,
    /// The submodules that have files of their own.
    pub submodules: BTreeSet<String>,
    pub items: BTreeSet<String>,
    /// The imports, by the name that each has in this file.
    pub imports: BTreeMap<String, Import>,
    pub glob_imports: Vec<Vec<String>>,
    /// The types for which the file has an `impl` block without a trait.
    pub implemented_types: Vec<Vec<String>>,
    paths_in_code: BTreeSet<Vec<String>>,
}

pub struct Import {
    pub path: Vec<String>,
    is_reexport: bool,
}

impl Source {
    pub fn read(file: PathBuf) -> Result<Self> {
        let syntax = syn::parse_file(&fs::read_to_string(&file)?)
            .with_context(|| format!("cannot parse {}", file.display()))?;
        let mut source = Self { file, ..Self::default() };
        source.visit_file(&syntax);
        Ok(source)
    }

    /// Returns the paths that the file depends on. A name that it only re-exports is not one.
    pub fn used_paths(&self) -> impl Iterator<Item = &Vec<String>> {
        let imports = self.imports.values().filter(|import| !import.is_reexport);
        imports.map(|import| &import.path).chain(&self.paths_in_code)
    }

    fn add_imports(&mut self, mut path: Vec<String>, tree: &UseTree, is_reexport: bool) {
        let (original, local) = match tree {
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
            UseTree::Glob(_) => return self.glob_imports.push(path),
            UseTree::Path(parent) => {
                path.push(parent.ident.to_string());
                return self.add_imports(path, &parent.tree, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_imports(path.clone(), tree, is_reexport);
                }
                return;
            }
        };
        if original != "self" {
            path.push(original.to_string());
        }
        let name = if local == "self" { path.last().cloned() } else { Some(local.to_string()) };
        self.imports.extend(name.map(|name| (name, Import { path, is_reexport })));
    }
}

impl Visit<'_> for Source {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if module.attrs.iter().any(is_cfg_test) => return,
            Item::Mod(module) if module.content.is_none() => {
                self.submodules.insert(module.ident.to_string());
            }
            Item::Use(import) => {
                let is_reexport = !matches!(import.vis, Visibility::Inherited);
                self.add_imports(Vec::new(), &import.tree, is_reexport);
            }
            Item::Impl(block) if block.trait_.is_none() => {
                if let Type::Path(name) = &*block.self_ty {
                    self.implemented_types.push(segments(&name.path));
                }
            }
            _ => self.items.extend(defined_name(item).map(ToString::to_string)),
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths_in_code.insert(segments(path));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        // Most macros, such as `format!`, take a list of expressions.
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        for argument in arguments.iter().flatten() {
            self.visit_expr(argument);
        }
    }

    // The path in `pub(super)` names a module, and is not a use of anything in it.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Mod(item) => Some(&item.ident),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        _ => None,
    }
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test")
}

fn segments(path: &syn::Path) -> Vec<String> {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}
