//! The memory-mapped file through which all processes share a machine's cards and contexts.
//!
//! A robust, process-shared mutex at the start of the file guards the [`State`]. Each context is also tied to
//! its process by locks on single bytes of the file. The kernel releases those when the process dies, which
//! is how `Session` learns that a context can be reaped.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::MmapRaw;

use crate::clock::Nanos;
use crate::scheduler::{Card, Context, MAX_CARDS};

const MAX_CONTEXTS: usize = 1024;
/// Linux gives the host's own PID namespace this fixed inode number.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Describes a collective kernel that is waiting for a second one to be launched.
#[repr(C)]
#[derive(Default)]
pub(crate) struct WaitingCollective {
    /// The slot of the kernel's context.
    pub slot: usize,
    /// The host PID of the context's owner. Zero means that no kernel is waiting.
    pub owner: u32,
    /// The reading of the context's clock at which the wait would time out.
    pub wait_ends: Nanos,
}

/// Holds everything about a machine that changes. A new file is all zeroes, which is an idle machine.
#[repr(C)]
pub(crate) struct State {
    /// Adding this to the monotonic clock gives Unix time. It is zero until the first session.
    pub epoch: Nanos,
    /// The number of host PIDs that have been given out.
    pub processes_started: u64,
    /// The wall time at which the contexts of dead processes were last reaped.
    pub last_reaped_at: Nanos,
    /// The wall time at which all NVML calls for samples so far will have finished.
    pub driver_locked_until: Nanos,
    pub waiting_collective: WaitingCollective,
    /// No context at or past this index is in use.
    pub slots_used: usize,
    pub cards: [Card; MAX_CARDS],
    pub contexts: [Context; MAX_CONTEXTS],
}

/// Describes the bytes of the file.
///
/// Libraries of different releases can have one file open together, so no field here or in its parts may move
/// unless the total size, which is in the file's name, changes too.
#[repr(C)]
struct Layout {
    mutex: libc::pthread_mutex_t,
    state: State,
    /// For each slot, the PID namespace (high half) and the PID (low half) of the process that created the
    /// context. A context can outlive its creator, and then no byte lock gives that PID.
    creators: [AtomicU64; MAX_CONTEXTS],
}

/// Holds an open, mapped state file.
///
/// Closing any descriptor of the file releases the process's byte locks, so the two libraries never drop this.
pub(crate) struct StateFile {
    file: File,
    map: MmapRaw,
    is_in_container: bool,
    path: PathBuf,
    /// The inode number of this process's PID namespace.
    namespace: u64,
    /// A second descriptor of the file, which plays the part of a real driver's device files. Forked children
    /// inherit its locks, so a context's memory stays in use until they have all closed it too.
    inherited_file: OnceLock<Option<File>>,
}

impl StateFile {
    /// Opens the state file in `dir`, and first creates it if there is none for this boot.
    pub fn open(dir: &Path) -> io::Result<Self> {
        // The name has the boot's ID because the monotonic clock restarts at boot. It has the layout's size
        // so that releases with different layouts use different files.
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let path = dir.join(format!("state-{}-{}", size_of::<Layout>(), boot.trim()));
        if !path.exists() {
            create(dir, &path)?;
        }
        let file = OpenOptions::new().read(true).write(true).open(&path)?;
        let map = MmapRaw::map_raw(&file)?;
        if map.len() != size_of::<Layout>() {
            return Err(io::Error::other("its state file is damaged"));
        }
        let namespace =
            std::fs::metadata("/proc/self/ns/pid").map_or(HOST_PID_NAMESPACE, |metadata| metadata.ino());
        let is_in_container = namespace != HOST_PID_NAMESPACE;
        Ok(Self { file, map, is_in_container, path, namespace, inherited_file: OnceLock::new() })
    }

    /// Locks the state against every other thread and process.
    pub fn lock(&self) -> StateGuard<'_> {
        let layout = self.map.as_mut_ptr().cast::<Layout>();
        // SAFETY: `create` initialised the mutex, and the mapping holds a whole `Layout`. The mutex makes the
        // reference to the state exclusive.
        unsafe {
            let mutex = &raw mut (*layout).mutex;
            // In a container, poll instead of blocking. The kernel knows the mutex's owner by its thread ID,
            // which a thread in another container can have too. If that thread were killed while it was
            // blocked here, the kernel would release the mutex while the real owner still held it.
            let attempt =
                if self.is_in_container { libc::pthread_mutex_trylock } else { libc::pthread_mutex_lock };
            let mut status = attempt(mutex);
            while status == libc::EBUSY {
                std::thread::sleep(std::time::Duration::from_micros(10));
                status = attempt(mutex);
            }
            // An owner that died mid-update leaves the state wrong by one slice at most, so it needs no repair.
            if status == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(mutex);
            }
            StateGuard { mutex, state: &mut (*layout).state }
        }
    }

    /// Ties the context in `slot` to this process, or unties it.
    ///
    /// The tie lasts until the process and all its forked children have exited or called `exec`.
    pub fn set_owned(&self, slot: usize, owned: bool) {
        let kind = if owned { libc::F_WRLCK } else { libc::F_UNLCK };
        // The first lock belongs to this process alone, and tells others its PID.
        byte_lock(&self.file, libc::F_SETLK, kind, slot);
        self.creator(slot).store(self.namespace << 32 | u64::from(std::process::id()), SeqCst);
        // The second lock belongs to the open file, which forked children share.
        let open = || OpenOptions::new().read(true).write(true).open(&self.path).ok();
        if let Some(file) = self.inherited_file.get_or_init(open) {
            byte_lock(file, libc::F_OFD_SETLK, kind, MAX_CONTEXTS + slot);
        }
    }

    /// Returns the PID, in the caller's namespace, of the process that owns the context in `slot`.
    ///
    /// The PID is zero if the caller's namespace cannot see the process. `None` means that no process keeps
    /// the context alive.
    pub fn owner(&self, slot: usize) -> Option<u32> {
        let holder_of = |byte| {
            // Unlike F_GETLK, this command also reports the caller's own locks.
            let answer = byte_lock(&self.file, libc::F_OFD_GETLK, libc::F_WRLCK, byte);
            (i32::from(answer.l_type) != libc::F_UNLCK).then_some(answer.l_pid.max(0) as u32)
        };
        if let Some(pid) = holder_of(slot) {
            return Some(pid);
        }
        // The creator is gone, but one of its forked children may still keep the context alive.
        let creator = self.creator(slot).load(SeqCst);
        holder_of(MAX_CONTEXTS + slot)?;
        Some(if creator >> 32 == self.namespace { creator as u32 } else { 0 })
    }

    fn creator(&self, slot: usize) -> &AtomicU64 {
        // SAFETY: the mapping holds a whole `Layout`, and any bytes are a valid atomic.
        unsafe { &(*self.map.as_ptr().cast::<Layout>()).creators[slot] }
    }
}

/// Runs an `fcntl` lock command on one byte of `file`, and returns the structure as the kernel left it.
fn byte_lock(file: &File, command: i32, kind: i32, byte: usize) -> libc::flock {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: `lock` is valid for reading and writing.
    unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) };
    lock
}

/// Creates the state file at `path`, unless another process does so first.
///
/// The file is prepared under a temporary name, so that nobody can open it before its mutex is ready.
fn create(dir: &Path, path: &Path) -> io::Result<()> {
    let temporary = tempfile::NamedTempFile::new_in(dir)?;
    temporary.as_file().set_len(size_of::<Layout>() as u64)?;
    temporary.as_file().set_permissions(Permissions::from_mode(0o666))?;
    let map = MmapRaw::map_raw(temporary.as_file())?;
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: no other process has the file yet, and the mutex is the first field of its layout.
    unsafe {
        libc::pthread_mutexattr_init(attributes.as_mut_ptr());
        libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
        libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
        libc::pthread_mutex_init(map.as_mut_ptr().cast(), attributes.as_ptr());
    }
    match temporary.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

/// Gives access to the state, and unlocks it when dropped.
pub(crate) struct StateGuard<'a> {
    mutex: *mut libc::pthread_mutex_t,
    state: &'a mut State,
}

impl Deref for StateGuard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state
    }
}

impl DerefMut for StateGuard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state
    }
}

impl Drop for StateGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked the mutex, because the raw pointer stops the guard from changing threads.
        unsafe { libc::pthread_mutex_unlock(self.mutex) };
    }
}
