//! Writing files so that a kill or a power cut at any point leaves the old contents or the new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};

pub const PRIVATE: u32 = 0o700;
pub const READABLE_BY_ALL: u32 = 0o755;
/// Anyone may add a file, and only its owner can remove it.
pub const OPEN_TO_ALL: u32 = 0o1777;

/// SELinux's label, which new files take from their folder.
const LABEL: &str = "security.selinux";
const FOR_CONTAINERS: &[u8] = b"system_u:object_r:container_file_t:s0\0";

/// Creates a folder and its parents, and gives the folder `mode` whatever the umask.
pub fn make_dir(dir: &Path, mode: u32) -> Result<()> {
    (fs::create_dir_all(dir).and_then(|()| fs::set_permissions(dir, Permissions::from_mode(mode))))
        .with_context(|| format!("cannot create {}", dir.display()))?;
    // Runtimes do not relabel what CDI mounts, and the loader skips a library that it may not read.
    if mode != PRIVATE && rustix::fs::getxattr(dir, LABEL, &mut [0; 256]).is_ok() {
        let _ = rustix::fs::setxattr(dir, LABEL, FOR_CONTAINERS, rustix::fs::XattrFlags::empty());
    }
    Ok(())
}

/// Gives a file these contents, unless it has them. One caller at a time: the draft has a fixed name, so
/// that killed agents leave no pile of them.
pub fn put(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    let write = || -> io::Result<()> {
        let draft = path.with_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(contents)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a whole folder, if it is there. Links inside are not followed.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { remove_tree(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// A tenant's folders can be deeper than any stack, so each is moved up into `root`, out of the tenant's reach.
fn remove_tree(root: &Path) -> io::Result<()> {
    let entries = |dir: &Path| fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>();
    let mut left = Vec::from_iter(entries(root)?.iter().map(fs::DirEntry::path));
    while let Some(path) = left.pop() {
        if !path.symlink_metadata()?.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        for entry in entries(&path)? {
            if entry.file_type()?.is_dir() {
                left.push(root.join(format!(".{}", entry.metadata()?.ino())));
                fs::rename(entry.path(), &left[left.len() - 1])?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        fs::remove_dir(path)?;
    }
    fs::remove_dir(root)
}

/// The names in a folder, sorted. A missing folder has none.
pub fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_is_removed_and_its_links_are_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [root, tree, draft, kept] =
            ["root", "root/tree", "root/draft", "kept"].map(|name| dir.path().join(name));
        fs::create_dir_all(&tree).and_then(|()| fs::create_dir_all(kept.join("inside"))).unwrap();
        std::os::unix::fs::symlink(&kept, tree.join("link")).unwrap();
        for _ in 0..3000 {
            fs::create_dir(&draft).unwrap();
            fs::rename(&tree, draft.join("deeper")).and_then(|()| fs::rename(&draft, &tree)).unwrap();
        }
        let small_stack = std::thread::Builder::new().stack_size(128 << 10);
        small_stack.spawn(move || remove(&root)).unwrap().join().unwrap().unwrap();
        assert_eq!((names_in(dir.path()), names_in(&kept)), (vec!["kept".into()], vec!["inside".into()]));
    }
}
