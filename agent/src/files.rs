//! File operations for the folders that the agent shares with containers. A kill or a power cut during a
//! write leaves either the old contents or the new, and removal is safe on a tree that a tenant has filled.

use std::fs::{self, DirEntry, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Only the agent's user can enter a folder with this mode.
pub const PRIVATE: u32 = 0o700;
/// Anyone can read a folder with this mode, and only the agent's user can change it.
pub const READABLE_BY_ALL: u32 = 0o755;
/// Anyone can add a file to a folder with this mode, and only the file's owner can remove it.
pub const WRITABLE_BY_ALL: u32 = 0o1777;

/// This extended attribute holds a folder's SELinux label, which new files in the folder inherit.
const SELINUX_ATTRIBUTE: &str = "security.selinux";
/// SELinux lets every container read a file with this label.
const CONTAINER_LABEL: &[u8] = b"system_u:object_r:container_file_t:s0\0";

/// Creates a folder and its parents, and gives the folder `mode` regardless of the umask.
pub fn make_dir(dir: &Path, mode: u32) -> Result<()> {
    fs::create_dir_all(dir)
        .and_then(|()| fs::set_permissions(dir, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot create {}", dir.display()))?;
    // Runtimes do not relabel CDI mounts. Without this label SELinux would hide the shim from the dynamic
    // loader, and the container would run with no limit.
    if mode != PRIVATE && rustix::fs::getxattr(dir, SELINUX_ATTRIBUTE, &mut [0; 256]).is_ok() {
        let _ =
            rustix::fs::setxattr(dir, SELINUX_ATTRIBUTE, CONTAINER_LABEL, rustix::fs::XattrFlags::empty());
    }
    Ok(())
}

/// Returns the temporary file that [`write_atomically`] uses for `path`. The name is the same in every run
/// and every release, so a killed agent leaves at most one such file, and the next agent can find it.
pub fn temporary_path(path: &Path) -> PathBuf {
    path.with_extension("draft")
}

/// Replaces a file's contents in one step, unless they are already `contents`.
/// Two callers must not write the same path at once, because they would share the temporary file.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|current| current == contents) {
        return Ok(());
    }
    let write = || -> io::Result<()> {
        let temporary = temporary_path(path);
        let mut file = File::create(&temporary)?;
        file.write_all(contents)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        fs::rename(temporary, path)?;
        path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a whole folder, if it exists. Symbolic links inside the folder are not followed.
pub fn remove(path: &Path) -> Result<()> {
    let outcome = if path.is_dir() { remove_tree(path) } else { fs::remove_file(path) };
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Removes a folder without recursion, because a tenant can nest folders deeply enough to overflow the stack.
/// Each subfolder is first moved up into `root`, which keeps paths short and is outside the tenant's mount.
fn remove_tree(root: &Path) -> io::Result<()> {
    let entries = |dir: &Path| fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>();
    let mut pending: Vec<_> = entries(root)?.iter().map(DirEntry::path).collect();
    while let Some(path) = pending.pop() {
        if !path.symlink_metadata()?.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        for entry in entries(&path)? {
            if entry.file_type()?.is_dir() {
                let moved = root.join(format!(".{}", entry.metadata()?.ino()));
                fs::rename(entry.path(), &moved)?;
                pending.push(moved);
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        fs::remove_dir(path)?;
    }
    fs::remove_dir(root)
}

/// Returns the sorted names of a folder's entries. The list is empty if the folder cannot be read.
pub fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_is_removed_and_its_links_are_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [root, tree, wrapper, kept] =
            ["root", "root/tree", "root/wrapper", "kept"].map(|name| dir.path().join(name));
        fs::create_dir_all(&tree).unwrap();
        fs::create_dir_all(kept.join("inside")).unwrap();
        std::os::unix::fs::symlink(&kept, tree.join("link")).unwrap();
        // The tree grows at its top, because the path to its bottom soon becomes too long to use.
        for _ in 0..3000 {
            fs::create_dir(&wrapper).unwrap();
            fs::rename(&tree, wrapper.join("deeper")).unwrap();
            fs::rename(&wrapper, &tree).unwrap();
        }

        let small_stack = std::thread::Builder::new().stack_size(128 << 10);
        small_stack.spawn(move || remove(&root)).unwrap().join().unwrap().unwrap();

        assert_eq!(names_in(dir.path()), ["kept"]);
        assert_eq!(names_in(&kept), ["inside"]);
    }
}
