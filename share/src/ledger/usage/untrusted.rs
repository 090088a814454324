//! Opens files in a folder that a tenant controls, without being led to a link, a pipe or a device.

use std::ffi::{CString, OsStr};
use std::fs::{File, OpenOptions};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The flags for reading. Without O_NONBLOCK, a pipe would block the reader for ever, and a file lease for 45 seconds.
const READING: libc::c_int = libc::O_RDONLY | libc::O_NONBLOCK;

/// An open folder. Files are opened relative to it, so replacing the folder meanwhile has no effect.
pub struct Folder {
    dir: File,
    /// False on a `nodev` mount. Otherwise a file's type is checked before it is opened, because merely opening a
    /// device can have an effect.
    may_have_devices: bool,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let flags = libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let dir = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
        let mut mount = MaybeUninit::<libc::statvfs>::zeroed();
        // SAFETY: the descriptor is open, and zeroes are a valid `statvfs` should the call fail.
        let flags = unsafe {
            libc::fstatvfs(dir.as_raw_fd(), mount.as_mut_ptr());
            mount.assume_init().f_flag
        };
        Ok(Self { dir, may_have_devices: flags & libc::ST_NODEV == 0 })
    }

    /// Opens a plain file of exactly `size` bytes.
    pub fn file(&self, name: &OsStr, size: usize) -> io::Result<File> {
        let not_plain = || io::Error::other("it is not a plain file");
        let file = self.open_at(name, if self.may_have_devices { libc::O_PATH } else { READING });
        let file = file
            .map_err(|error| if error.raw_os_error() == Some(libc::ELOOP) { not_plain() } else { error })?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(not_plain());
        }
        if metadata.len() != size as u64 {
            return Err(io::Error::other(format!("it has {} bytes, and should have {size}", metadata.len())));
        }
        if !self.may_have_devices {
            return Ok(file);
        }
        // Open it through its descriptor, because the name may belong to another file by now.
        let again = OpenOptions::new()
            .read(true)
            .custom_flags(READING)
            .open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        again.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other("/proc is not mounted"),
            _ => error,
        })
    }

    fn open_at(&self, name: &OsStr, flags: libc::c_int) -> io::Result<File> {
        let (name, flags) = (CString::new(name.as_bytes())?, flags | libc::O_NOFOLLOW | libc::O_CLOEXEC);
        // SAFETY: the name is a C string, and nothing else owns the new descriptor.
        unsafe {
            match libc::openat(self.dir.as_raw_fd(), name.as_ptr(), flags) {
                ..0 => Err(io::Error::last_os_error()),
                descriptor => Ok(File::from_raw_fd(descriptor)),
            }
        }
    }
}

/// Returns the 64-bit word at a byte offset, or zero if that is past the end.
pub fn word(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

/// Returns the 32-bit word at a byte offset, or zero if that is past the end.
pub fn half_word(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |half| u32::from_le_bytes(*half))
}
