//! Another process, or this one, as `/proc` shows it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_share::locations::LIBRARY_FILE;

/// Deeper than any real tree, and a bound should PIDs be reused during the walk.
const MOST_ANCESTORS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(pub u32);

impl Process {
    pub fn this() -> Self {
        Self(std::process::id())
    }

    pub fn file(self, name: &str) -> PathBuf {
        let dir = if self == Self::this() { "self".into() } else { self.0.to_string() };
        Path::new("/proc").join(dir).join(name)
    }

    /// Tells it from every other that has had its PID, also before a reboot. `None` once it has ended.
    pub fn birth(self) -> Option<String> {
        const STATE: usize = 3;
        const START_TIME: usize = 22;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        self.stat(STATE).filter(|state| state != "Z")?;
        Some(format!("{}/{}", boot.trim(), self.stat(START_TIME)?))
    }

    /// Itself, its parent, and so on.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        const PARENT: usize = 4;
        std::iter::successors(Some(self), |child| child.stat(PARENT)?.parse().ok().map(Self))
            .take(MOST_ANCESTORS)
    }

    /// Whether it has mapped a file whose name starts so.
    pub fn has_loaded(self, library: &str) -> io::Result<bool> {
        let maps = fs::read(self.file("maps"))?;
        let is_it = |line: &str| line.rsplit_once('/').is_some_and(|(_, name)| name.starts_with(library));
        Ok(String::from_utf8_lossy(&maps).lines().any(is_it))
    }

    /// The variables that it started with.
    pub fn environment(self) -> io::Result<Vec<(OsString, OsString)>> {
        if self == Self::this() {
            return Ok(std::env::vars_os().collect());
        }
        let pair = |entry: &[u8]| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
        };
        Ok(fs::read(self.file("environ"))?.split(|&byte| byte == 0).filter_map(pair).collect())
    }

    /// How this process reaches what that one calls `path`.
    pub fn reach(self, path: &Path) -> PathBuf {
        match path.strip_prefix("/") {
            _ if self == Self::this() => path.to_owned(),
            Ok(below_root) => self.file("root").join(below_root),
            Err(_) => self.file("cwd").join(path),
        }
    }

    /// A field of its `stat` file, numbered as in proc(5). The second, its name, may hold anything.
    fn stat(self, field: usize) -> Option<String> {
        let text = fs::read(self.file("stat")).ok()?;
        Some(String::from_utf8_lossy(&text).rsplit_once(") ")?.1.split(' ').nth(field - 3)?.to_owned())
    }
}

/// If it is, whatever preloaded it here will preload it into a command too.
pub fn is_shim_loaded() -> bool {
    let soname = std::ffi::CString::new(LIBRARY_FILE).unwrap_or_default();
    // SAFETY: with RTLD_NOLOAD no code is loaded or run.
    !unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}
