//! The imports between the files of a crate, and the circles among them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use crate::resolve::{Target, resolve};
use crate::source::{Segments, read_crate};

/// One file's use of an item that another file defines. A file is named by the path of its module.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    /// The file that uses the item.
    pub from: Segments,
    /// The file that defines it.
    pub to: Segments,
    /// One path by which it is used.
    pub by: String,
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |path: &Segments| if path.is_empty() { "the root".to_owned() } else { path.join("::") };
        write!(f, "{} imports {} ({})", name(&self.from), name(&self.to), self.by)
    }
}

/// Returns the imports of the crate whose root file is `root`, one for each pair of files.
pub fn imports(root: &Path) -> Vec<Import> {
    let modules = read_crate(root);
    let mut imports = BTreeMap::new();
    for (path, module) in &modules {
        for mention in &module.mentions {
            // Naming a module is no dependency by itself. Each item that is used through it is.
            if let Some(Target::ItemOf(owner)) = resolve(&modules, path, mention)
                && modules[&owner].file != module.file
            {
                imports.insert((module.file.clone(), modules[&owner].file.clone()), mention.join("::"));
            }
        }
    }
    imports.into_iter().map(|((from, to), by)| Import { from, to, by }).collect()
}

/// Returns the imports that form circles. A folder counts as one unit among the files and folders beside it, so two
/// folders that import each other are a circle even if no two of their files are.
pub fn circles(imports: &[Import]) -> Vec<&Import> {
    let mut left = Vec::from_iter(imports);
    // An import cannot be in a circle if nothing imports its source, or if its target imports nothing.
    loop {
        let (sources, targets): (BTreeSet<_>, BTreeSet<_>) = left.iter().map(|import| units(import)).unzip();
        let count = left.len();
        left.retain(|import| {
            let (from, to) = units(import);
            targets.contains(&from) && sources.contains(&to)
        });
        if left.len() == count {
            return left;
        }
    }
}

/// A file or folder, as the folder that holds it and its name there. That folder's own `mod.rs` has no name.
type Unit<'a> = (&'a [String], Option<&'a String>);

/// Returns the two sibling units that an import connects.
fn units(Import { from, to, .. }: &Import) -> (Unit<'_>, Unit<'_>) {
    let common = from.iter().zip(to).take_while(|(a, b)| a == b).count();
    ((&from[..common], from.get(common)), (&to[..common], to.get(common)))
}
