//! Locks on single bytes of a file, with which a process shows that it is alive.
//!
//! These are Linux's open file description (OFD) locks. They belong to an open file and not to a process, and the
//! kernel drops them when the last descriptor or mapping of that open file goes. No call here waits.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use memmap2::{Advice, MmapOptions, MmapRaw};

/// The kinds of request for a byte.
#[derive(Clone, Copy)]
pub(super) enum Lock {
    /// Conflicts with every other lock.
    Exclusive = libc::F_WRLCK as isize,
    /// Conflicts only with an exclusive lock.
    Shared = libc::F_RDLCK as isize,
    Unlock = libc::F_UNLCK as isize,
}

fn request(lock: Lock, byte: usize) -> libc::flock {
    libc::flock {
        l_type: lock as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: byte as libc::off_t,
        l_len: 1,
        l_pid: 0,
    }
}

/// Returns whether another open file has an exclusive lock on `byte`. It takes no lock.
pub(super) fn is_locked_exclusively(file: &File, byte: usize) -> io::Result<bool> {
    would_fail(file, Lock::Shared, byte)
}

/// Returns whether another open file has a lock that conflicts with `lock`. It takes no lock.
pub(super) fn would_fail(file: &File, lock: Lock, byte: usize) -> io::Result<bool> {
    let mut conflict = request(lock, byte);
    // SAFETY: the descriptor is open, and the request outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &mut conflict) } {
        0 => Ok(conflict.l_type != Lock::Unlock as libc::c_short),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Locks one byte for this open file, or returns `false` if another has a conflicting lock.
pub(super) fn try_lock(file: &File, lock: Lock, byte: usize) -> io::Result<bool> {
    let request = request(lock, byte);
    // SAFETY: the descriptor is open, and the request outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &request) } == 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::EAGAIN | libc::EACCES) => Ok(false),
        _ => Err(error),
    }
}

/// A file's device and inode, which tell it apart from a later file with the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId(u64, u64);

impl FileId {
    pub fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}

/// A lock that lasts until this value is dropped, or the process dies or calls `exec`.
pub(super) enum HeldLock {
    /// A mapping keeps the file open, so the lock survives a program that closes every descriptor.
    Mapping { map: MmapRaw },
    /// A descriptor keeps the file open, on file systems where a mapping may not.
    Descriptor(File, FileId),
}

impl HeldLock {
    /// Lets go of a forked child's copy of the lock. A mapping needs nothing, because a child does not inherit it.
    pub fn close_in_child(&self) {
        // The program may have closed the descriptor, and have got its number again for a file of its own.
        if let Self::Descriptor(file, id) = self
            && FileId::of(file).is_ok_and(|now| now == *id)
        {
            // SAFETY: the caller never uses or drops this value again.
            unsafe { libc::close(file.as_raw_fd()) };
        }
    }
}

/// Locks `byte` of `file` for this process, or returns `None` if another has a conflicting lock.
pub(super) fn hold(file: File, lock: Lock, byte: usize) -> io::Result<Option<HeldLock>> {
    let held = hold_across_fork(file, lock, byte)?;
    if let Some(HeldLock::Mapping { map }) = &held {
        map.advise(Advice::DontFork)?;
    }
    Ok(held)
}

/// Does the same as [`hold`], but the lock lasts until every forked child has also died or called `exec`.
pub(super) fn hold_across_fork(file: File, lock: Lock, byte: usize) -> io::Result<Option<HeldLock>> {
    if !try_lock(&file, lock, byte)? {
        return Ok(None);
    }
    if !mapping_keeps_lock(&file) {
        return FileId::of(&file).map(|id| Some(HeldLock::Descriptor(file, id)));
    }
    Ok(Some(HeldLock::Mapping { map: MmapOptions::new().len(1).map_raw_read_only(&file)? }))
}

/// Returns whether a mapping of `file` is known to keep its locks alive.
///
/// That is not so on a stacked file system such as overlayfs, which maps the underlying file and not the locked one.
pub(super) fn mapping_keeps_lock(file: &File) -> bool {
    let mut info = MaybeUninit::<libc::statfs>::zeroed();
    // SAFETY: the descriptor is open, and zeroes are a valid `statfs` should the call fail.
    let kind = unsafe {
        libc::fstatfs(file.as_raw_fd(), info.as_mut_ptr());
        info.assume_init().f_type
    };
    [libc::TMPFS_MAGIC, libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC]
        .contains(&kind)
}
