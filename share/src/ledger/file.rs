//! The ledger and its counters on disk: creating a file for every user, and telling it from one that has
//! taken its name.

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::layout::IN_USE_BYTE;
use crate::locking::{self, Grip, Lock, try_lock};

pub(super) fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// The file appears whole and with its final mode, whatever the umask. The loser of a race to create
/// it is told that it is busy.
pub(crate) fn open_or_create(path: &Path, format: u64, size: u64) -> io::Result<File> {
    match open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        opened => return opened,
    }
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    // Written out, because a hole on a full disk would be a SIGBUS later and not an error now.
    io::copy(&mut format.to_le_bytes().chain(io::repeat(0)).take(size), &mut draft)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o666))?;
    // Locked before it has its name, or another run could take it for a leftover and remove it.
    try_lock(draft.as_file(), Lock::Inspect, IN_USE_BYTE)?;
    draft.persist_noclobber(path).map_err(|failure| match failure.error.kind() {
        io::ErrorKind::AlreadyExists => io::ErrorKind::ResourceBusy.into(),
        _ => failure.error,
    })
}

/// Tries again while another process is creating or removing the file.
pub(crate) fn patiently<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..50 {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                std::thread::sleep(std::time::Duration::from_millis(10))
            }
            outcome => return outcome,
        }
    }
    attempt()
}

/// Keeps `file` from being cleared away. It is busy if that is happening now.
pub(crate) fn keep_in_use(file: File, path: &Path) -> io::Result<Grip> {
    let identity = Identity::of(&file)?;
    let in_use = locking::grip(file, Lock::Inspect, IN_USE_BYTE)?.ok_or(io::ErrorKind::ResourceBusy)?;
    reopen(path, identity).map_err(|_| io::ErrorKind::ResourceBusy)?;
    Ok(in_use)
}

pub(super) fn reopen(path: &Path, identity: Identity) -> io::Result<File> {
    let file = open(path)?;
    if Identity::of(&file)? != identity {
        return Err(io::Error::other("it was replaced while in use"));
    }
    Ok(file)
}

/// What tells a file from another that has taken its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Identity(u64, u64);

impl Identity {
    pub fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}
