//! Reads what `/proc` says of a process: its ancestors, its start time, its libraries and its variables.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_share::effective::ProcessEnv;

/// No real process tree is this deep. The bound ends the walk if a reused PID turns the tree into a loop.
const MAX_ANCESTORS: usize = 256;

// These are fields of `/proc/PID/stat`, numbered as in proc(5).
const STAT_STATE: usize = 3;
const STAT_PARENT: usize = 4;
const STAT_START_TIME: usize = 22;

/// Identifies a process by its PID. The process may end at any moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(pub u32);

impl Process {
    /// Returns the calling process.
    pub fn current() -> Self {
        Self(std::process::id())
    }

    /// Returns the process's folder in `/proc`.
    pub fn proc_dir(self) -> PathBuf {
        // `self` is right even where `/proc` was mounted for another PID namespace.
        let name = if self == Self::current() { "self".into() } else { self.0.to_string() };
        Path::new("/proc").join(name)
    }

    /// Returns the boot's ID and the process's start time, which distinguish it from every other process that has
    /// had its PID. Returns `None` if the process has ended.
    pub fn start_id(self) -> Option<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        self.stat(STAT_STATE).filter(|state| state != "Z")?;
        Some(format!("{}/{}", boot.trim(), self.stat(STAT_START_TIME)?))
    }

    /// Returns the process's command name. The process chooses it, so it may be any text.
    pub fn command(self) -> Option<String> {
        let name = fs::read(self.proc_dir().join("comm")).ok()?;
        Some(String::from_utf8_lossy(&name).trim_end().to_owned())
    }

    /// Returns whether this process is `ancestor`, or one of its descendants.
    pub fn descends_from(self, ancestor: Self) -> bool {
        let parent = |child: &Self| child.stat(STAT_PARENT)?.parse().ok().map(Self);
        std::iter::successors(Some(self), parent).take(MAX_ANCESTORS).any(|process| process == ancestor)
    }

    /// Returns whether the process has mapped a file whose name starts with `library`.
    pub fn has_loaded(self, library: &str) -> io::Result<bool> {
        let maps = fs::read(self.proc_dir().join("maps"))?;
        let is_library =
            |line: &str| line.rsplit_once('/').is_some_and(|(_, name)| name.starts_with(library));
        Ok(String::from_utf8_lossy(&maps).lines().any(is_library))
    }

    /// Returns the process's variables and view of the file system, from which its limits are computed. For another
    /// process, the variables are those that it started with.
    pub fn env(self) -> io::Result<ProcessEnv> {
        if self == Self::current() {
            return Ok(ProcessEnv::current());
        }
        let name_and_value = |entry: &[u8]| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
        };
        let environ = fs::read(self.proc_dir().join("environ"))?;
        let variables = environ.split(|&byte| byte == 0).filter_map(name_and_value).collect();
        Ok(ProcessEnv::new(variables, Some(self.proc_dir())))
    }

    /// Returns a field of the process's `stat` file, from the third onwards.
    fn stat(self, field: usize) -> Option<String> {
        let text = fs::read(self.proc_dir().join("stat")).ok()?;
        let text = String::from_utf8_lossy(&text);
        // The second field is the program's name in brackets, which may itself hold spaces and brackets.
        let (_, after_name) = text.rsplit_once(") ")?;
        after_name.split(' ').nth(field - STAT_STATE).map(str::to_owned)
    }
}
