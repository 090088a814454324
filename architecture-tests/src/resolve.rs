//! Follows a path through `use` declarations and re-exports to the module that defines its item.

use crate::source::{Modules, Segments};

/// Bounds a chain of re-exports. Two modules can import each other with globs, which would never end.
const MAX_DEPTH: usize = 8;

/// What a path names inside the crate.
pub enum Target {
    Module(Segments),
    /// An item that this module defines.
    ItemOf(Segments),
}

/// Resolves a path as it is written in the module `from`. Returns `None` if it names nothing in the crate.
pub fn resolve(modules: &Modules, from: &[String], path: &[String]) -> Option<Target> {
    match path[0].strip_suffix('!') {
        // A macro can be in scope without an import.
        Some(name) => {
            let (owner, _) = modules.iter().find(|(_, module)| module.macros.contains(name))?;
            Some(Target::ItemOf(owner.clone()))
        }
        None => follow(modules, from, path, 0),
    }
}

fn follow(modules: &Modules, from: &[String], path: &[String], depth: usize) -> Option<Target> {
    let mut module = from.to_vec();
    for (index, segment) in path.iter().enumerate() {
        match segment.as_str() {
            "crate" => module.clear(),
            "self" => {}
            "super" => drop(module.pop()),
            name => match look_up(modules, &module, name, depth) {
                Some(Target::Module(inner)) => module = inner,
                // A name that cannot be found in one of our modules was defined there by a macro.
                None if index > 0 && !modules[&module].aliases.contains_key(name) => {
                    return Some(Target::ItemOf(module));
                }
                found => return found,
            },
        }
    }
    Some(Target::Module(module))
}

fn look_up(modules: &Modules, path: &[String], name: &str, depth: usize) -> Option<Target> {
    let (module, child) = (&modules[path], [path, &[name.to_owned()]].concat());
    if modules.contains_key(&child) {
        Some(Target::Module(child))
    } else if module.items.contains(name) {
        Some(Target::ItemOf(path.to_vec()))
    } else if depth == MAX_DEPTH {
        None
    } else if let Some(target) = module.aliases.get(name) {
        follow(modules, path, target, depth + 1)
    } else {
        let others = module.globs.iter().filter(|glob| glob[0] != name);
        others.filter_map(|glob| follow(modules, path, glob, depth + 1)).find_map(|target| match target {
            Target::Module(globbed) => look_up(modules, &globbed, name, depth + 1),
            Target::ItemOf(_) => None,
        })
    }
}
