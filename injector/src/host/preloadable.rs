//! Whether the loader will preload the shim into a program.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::elf::{DT_SONAME, FileHeader64, PT_INTERP};
use object::read::ReadCache;
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{FileKind, LittleEndian};

/// Linux follows no more scripts than this.
const MOST_SCRIPTS: usize = 4;

/// The file that `command` ends up running and what keeps the shim out of it, if anything is seen to.
pub fn obstacle(command: &OsStr) -> Option<(PathBuf, &'static str)> {
    let first = find(command)?;
    let program =
        std::iter::successors(Some(first), |script| interpreter(script)).take(MOST_SCRIPTS + 1).last()?;
    let file = File::open(&program).ok()?;
    let cause = if changes_identity(&file)? { "runs as another user or group" } else { obstacle_in(file)? };
    Some((program, cause))
}

fn find(command: &OsStr) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    if command.as_bytes().contains(&b'/') {
        return Some(command.into()).filter(is_program);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(command)).find(is_program)
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let word = start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    find(OsStr::from_bytes(word))
}

fn changes_identity(file: &File) -> Option<bool> {
    // SAFETY: neither has preconditions.
    let (metadata, (user, group)) = (file.metadata().ok()?, unsafe { (libc::getuid(), libc::getgid()) });
    let sets = |bit| metadata.mode() & bit != 0;
    Some(sets(libc::S_ISUID) && metadata.uid() != user || sets(libc::S_ISGID) && metadata.gid() != group)
}

fn obstacle_in(file: File) -> Option<&'static str> {
    let data = &ReadCache::new(file);
    if FileKind::parse(data).ok()? == FileKind::Elf32 {
        return Some("is a 32-bit program");
    }
    let segments =
        FileHeader64::<LittleEndian>::parse(data).ok()?.program_headers(LittleEndian, data).ok()?;
    let mut entries =
        segments.iter().filter_map(|segment| segment.dynamic(LittleEndian, data).ok()?).flatten();
    // The loader has no loader, but it has a library's name.
    let is_loader = entries.any(|entry| entry.d_tag(LittleEndian) == DT_SONAME);
    let has_loader = segments.iter().any(|segment| segment.p_type(LittleEndian) == PT_INTERP);
    (!has_loader && !is_loader).then_some("is statically linked")
}
