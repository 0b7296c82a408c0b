//! Reads a crate's source into its modules and what each of them uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// A path from the crate's root.
pub type Name = Vec<String>;

#[derive(Default)]
struct Module {
    /// The module whose file holds this one: itself, unless it is inline.
    file: Name,
    /// What each `use` binds, as it was written.
    bindings: BTreeMap<String, Name>,
    /// The modules from which it takes every name.
    globs: Vec<Name>,
    /// The names of its own items.
    defined: BTreeSet<String>,
    /// The paths in its code and in its private `use`s. A re-export only names an item's owner.
    mentions: BTreeSet<Name>,
    /// The paths in its `pub use`s.
    exports: BTreeSet<Name>,
}

pub struct Tree(BTreeMap<Name, Module>);

/// Where a path leads.
enum Owner {
    Module(Name),
    /// Another crate, or a local name.
    Elsewhere(Name),
}

impl Tree {
    /// Test code and `compat` are left out.
    pub fn read(root: &Path) -> Self {
        let mut tree = Self(BTreeMap::new());
        tree.add(&Name::new(), &Name::new(), root.parent().unwrap(), &parse(root));
        tree
    }

    fn add(&mut self, name: &Name, file: &Name, directory: &Path, items: &[Item]) {
        let mut module = Module { file: file.clone(), ..Module::default() };
        for item in items {
            let Item::Mod(child) = item else {
                module.defined.extend(name_of(item));
                module.visit_item(item);
                continue;
            };
            if is_for_tests(&child.attrs) || child.ident == "compat" {
                continue;
            }
            let child_name = [name.clone(), vec![child.ident.to_string()]].concat();
            let directory = directory.join(child.ident.to_string());
            if let Some((_, items)) = &child.content {
                self.add(&child_name, file, &directory, items);
            } else {
                let paths = [directory.with_extension("rs"), directory.join("mod.rs")];
                let path = paths.iter().find(|path| path.exists()).expect("a module has a file");
                self.add(&child_name, &child_name, &directory, &parse(path));
            }
        }
        self.0.insert(name.clone(), module);
    }

    /// Follows a path, through any re-exports, to the module that defines its item.
    fn resolve(&self, from: &Name, path: &[String]) -> Owner {
        let mut here = from.clone();
        for (position, segment) in path.iter().enumerate() {
            let child = [here.clone(), vec![segment.clone()]].concat();
            match segment.as_str() {
                "crate" => here.clear(),
                "super" => drop(here.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => here = child,
                "compat" => return Owner::Elsewhere(vec![segment.clone()]),
                _ => {
                    let bound = self.0[&here].bindings.get(segment);
                    return match bound.filter(|bound| bound[0] != *segment) {
                        Some(bound) => {
                            self.resolve(&here, &[bound, &path[position + 1..]].concat())
                        }
                        None if position == 0 => Owner::Elsewhere(path.to_vec()),
                        None => self.look_in_globs(here, segment),
                    };
                }
            }
        }
        Owner::Module(here)
    }

    /// A name that a module neither defines nor binds may be one of `compat`'s.
    fn look_in_globs(&self, here: Name, name: &str) -> Owner {
        let module = &self.0[&here];
        let mut sources = module.globs.iter().map(|glob| self.resolve(&here, glob));
        let source = sources.find(|source| match source {
            Owner::Module(source) => self.0[source].defined.contains(name),
            Owner::Elsewhere(path) => path[0] == "compat",
        });
        source.filter(|_| !module.defined.contains(name)).unwrap_or(Owner::Module(here))
    }

    fn edges(&self, paths: impl Fn(&Module) -> &BTreeSet<Name>) -> BTreeSet<(Name, Name)> {
        let mut edges = BTreeSet::new();
        for (name, module) in &self.0 {
            for path in paths(module) {
                if let Owner::Module(owner) = self.resolve(name, path) {
                    edges.insert((module.file.clone(), self.0[&owner].file.clone()));
                }
            }
        }
        edges.retain(|(user, used)| user != used);
        edges
    }

    /// Which file's code uses an item of which other.
    pub fn uses(&self) -> BTreeSet<(Name, Name)> {
        self.edges(|module| &module.mentions)
    }

    /// Which file re-exports an item of which other.
    pub fn exports(&self) -> BTreeSet<(Name, Name)> {
        self.edges(|module| &module.exports)
    }

    /// A layer's paths that lead out of the crate or into `compat`, each with the file that has it.
    pub fn foreign_paths(&self, layer: &str) -> BTreeSet<(Name, String)> {
        let mut found = BTreeSet::new();
        for (name, module) in
            self.0.iter().filter(|(name, _)| name.first().is_some_and(|top| top == layer))
        {
            for path in &module.mentions {
                if let Owner::Elsewhere(path) = self.resolve(name, path) {
                    found.insert((module.file.clone(), path.join("::")));
                }
            }
        }
        found
    }

    pub fn files(&self) -> BTreeSet<&Name> {
        self.0.values().map(|module| &module.file).collect()
    }
}

fn parse(path: &Path) -> Vec<Item> {
    let source = fs::read_to_string(path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
    syn::parse_file(&source).unwrap_or_else(|e| panic!("{}: {e}", path.display())).items
}

fn name_of(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.into_iter().any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

impl Module {
    fn add_use(&mut self, mut path: Name, tree: &UseTree, exported: bool) {
        let (last, bound) = match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.add_use(path, &inner.tree, exported);
            }
            UseTree::Group(group) => {
                group.items.iter().for_each(|tree| self.add_use(path.clone(), tree, exported));
                return;
            }
            UseTree::Glob(_) => {
                self.globs.push(path.clone());
                (None, None)
            }
            UseTree::Name(name) => (Some(&name.ident), None),
            UseTree::Rename(rename) => (Some(&rename.ident), Some(rename.rename.to_string())),
        };
        path.extend(last.filter(|last| *last != "self").map(ToString::to_string));
        if let Some(bound) = bound.or_else(|| last.and(path.last().cloned())) {
            self.bindings.insert(bound, path.clone());
        }
        if exported { &mut self.exports } else { &mut self.mentions }.insert(path);
    }

    /// A macro's arguments are only tokens, so this takes each run of names joined by `::`.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Name::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(name) if colons == 2 => path.push(name.to_string()),
                other => {
                    self.add_path(std::mem::take(&mut path));
                    match other {
                        TokenTree::Ident(name) => path.push(name.to_string()),
                        TokenTree::Group(group) => self.add_tokens(group.stream()),
                        _ => {}
                    }
                }
            }
            colons = 0;
        }
        self.add_path(path);
    }

    /// A lone name in lower case is most likely a variable, whatever module shares it.
    fn add_path(&mut self, path: Name) {
        if path.len() > 1 || path.iter().any(|name| name.starts_with(char::is_uppercase)) {
            self.mentions.insert(path);
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.add_use(Name::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_tokens(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    /// `pub(in path)` uses nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
