//! Reads the modules of a crate: what each one defines, what it imports, and which paths its code mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Attribute, Item, UseTree, Visibility};

/// The segments of a Rust path. A module's own path starts below `crate`, so the root module's is empty.
pub type Segments = Vec<String>;

/// Every module of a crate, by its path. Code under `#[cfg(test)]` is left out.
pub type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
pub struct Module {
    /// The path of the module that has the file to itself. It differs from this module's for an inline `mod`.
    pub file: Segments,
    /// The names of the items that it defines, and of the macros among them.
    pub items: BTreeSet<String>,
    pub macros: BTreeSet<String>,
    /// What each `use` brings into scope, by the name that it gets.
    pub aliases: BTreeMap<String, Segments>,
    /// The paths before each `::*`.
    pub globs: Vec<Segments>,
    /// The paths that it depends on. A re-export alone is no dependency: it only lets others reach the item.
    pub mentions: BTreeSet<Segments>,
}

/// Reads the crate whose root is `lib.rs` or `main.rs` at this path.
pub fn read_crate(root: &Path) -> Modules {
    let mut modules = Modules::new();
    read_items(&mut modules, root.parent().unwrap(), &[], &[], parse(root));
    modules
}

fn parse(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display())).items
}

fn read_items(modules: &mut Modules, src: &Path, path: &[String], file: &[String], items: Vec<Item>) {
    let mut module = Module { file: file.to_vec(), ..Module::default() };
    for item in items {
        let (attributes, name) = attributes_and_name(&item);
        if attributes.iter().any(is_cfg_test) {
            continue;
        }
        module.items.extend(name.clone());
        match item {
            Item::Mod(child) => {
                let child_path = [path, &[child.ident.to_string()]].concat();
                match child.content {
                    Some((_, items)) => read_items(modules, src, &child_path, file, items),
                    None => {
                        let dir = src.join(child_path.join("/"));
                        let source = if dir.join("mod.rs").exists() { dir.join("mod") } else { dir };
                        read_items(
                            modules,
                            src,
                            &child_path,
                            &child_path,
                            parse(&source.with_extension("rs")),
                        );
                    }
                }
            }
            Item::Use(import) => {
                for (alias, target) in flatten(&import.tree, Vec::new()) {
                    if matches!(import.vis, Visibility::Inherited) {
                        module.mentions.insert(target.clone());
                    }
                    match alias {
                        Some(alias) => module.aliases.extend([(alias, target)]),
                        None => module.globs.push(target),
                    }
                }
            }
            _ => {
                module.macros.extend(name.filter(|_| matches!(item, Item::Macro(_))));
                collect_paths(item.into_token_stream(), &[], &mut module.mentions);
            }
        }
    }
    modules.insert(path.to_vec(), module);
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
}

fn attributes_and_name(item: &Item) -> (&[Attribute], Option<String>) {
    let (attributes, name) = match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Mod(item) => (&item.attrs, None),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Use(item) => (&item.attrs, None),
        _ => return (&[], None),
    };
    (attributes, name.map(ToString::to_string))
}

/// Lists what a `use` imports, each with the name that it gets. A glob has no name.
fn flatten(tree: &UseTree, prefix: Segments) -> Vec<(Option<String>, Segments)> {
    let join = |name: &syn::Ident| match name.to_string() {
        name if name == "self" && !prefix.is_empty() => prefix.clone(),
        name => [prefix.clone(), vec![name]].concat(),
    };
    match tree {
        UseTree::Path(path) => flatten(&path.tree, join(&path.ident)),
        UseTree::Name(name) => vec![(join(&name.ident).pop(), join(&name.ident))],
        UseTree::Rename(rename) => vec![(Some(rename.rename.to_string()), join(&rename.ident))],
        UseTree::Glob(_) => vec![(None, prefix)],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, prefix.clone())).collect(),
    }
}

/// Collects the paths in some code. It reads tokens and not a syntax tree, so that it also sees inside macros.
///
/// A macro's name is collected with its `!`. `prefix` is the path before `::{`, in a `use` inside a function.
fn collect_paths(tokens: TokenStream, prefix: &[String], paths: &mut BTreeSet<Segments>) {
    let tokens = Vec::from_iter(tokens);
    let is_punct =
        |index: usize, c| matches!(tokens.get(index), Some(TokenTree::Punct(it)) if it.as_char() == c);
    let follows = |index: usize, c| index > 0 && is_punct(index - 1, c);
    let mut path = Segments::new();
    for (index, token) in tokens.iter().enumerate() {
        let continues = follows(index, ':') && follows(index - 1, ':');
        match token {
            TokenTree::Ident(name) => {
                if !continues {
                    path = prefix.to_vec();
                }
                path.push(name.to_string());
                let has_more = is_punct(index + 1, ':') && is_punct(index + 2, ':');
                let is_member = follows(index, '.') && !follows(index - 1, '.');
                let is_label = is_punct(index + 1, ':') && !has_more;
                if is_punct(index + 1, '!') && path.len() == 1 {
                    paths.insert(vec![format!("{name}!")]);
                }
                if !has_more && !is_member && !is_label {
                    paths.insert(path.clone());
                } else if has_more && is_punct(index + 3, '<') {
                    paths.insert(std::mem::take(&mut path));
                }
            }
            TokenTree::Group(group) => {
                collect_paths(group.stream(), if continues { &path } else { &[] }, paths)
            }
            TokenTree::Punct(_) | TokenTree::Literal(_) => {}
        }
    }
}
