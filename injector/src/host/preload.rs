//! Tells whether the shim is loaded in this process, and whether the loader can preload it into another program.
//!
//! The loader skips `LD_PRELOAD` without a word for static, 32-bit and set-user-ID programs. `run` and `doctor` look
//! at the program's file, so that they can tell the user why a share does not apply.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aliquot_share::locations::LIBRARY_FILE;
use object::elf::{DT_SONAME, FileHeader64, PT_INTERP, SHT_DYNSYM};
use object::read::ReadCache;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use object::{FileKind, LittleEndian};
use rustix::process::{getgid, getuid};

/// A script's interpreter may itself be a script, and Linux follows such a chain this far.
const MAX_NESTED_SCRIPTS: usize = 4;
/// Linux reads this much of a script's `#!` line.
const MAX_SHEBANG_BYTES: u64 = 256;

/// These programs hand their work to a daemon, which starts it outside the caller's share.
const DAEMON_CLIENTS: [&str; 8] =
    ["docker", "docker-compose", "podman", "podman-compose", "nerdctl", "ctr", "systemd-run", "sbatch"];

/// Says why the shim cannot be preloaded into a program.
pub struct Obstacle {
    /// The file that is executed in the end. For a script, this is its interpreter.
    pub program: PathBuf,
    /// The rest of a sentence that starts with the program's name, such as "is statically linked".
    pub cause: &'static str,
}

/// Returns whether the shim is loaded in this process. If it is, this process's children will load it too.
pub fn is_shim_loaded() -> bool {
    let soname = CString::new(LIBRARY_FILE).expect("the library's name has no zero byte");
    // SAFETY: with RTLD_NOLOAD no code is loaded or run.
    !unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

/// Returns what would keep the shim out of `command`, or `None` if nothing would or the file cannot be read.
pub fn find_obstacle(command: &Path) -> Option<Obstacle> {
    let program = executed_file(command)?;
    let file = File::open(&program).ok()?;
    let cause = if changes_identity(&file)? { "runs as another user or group" } else { elf_obstacle(file)? };
    Some(Obstacle { program, cause })
}

/// Returns whether the command starts containers or jobs that do not inherit its share.
pub fn starts_work_elsewhere(command: &Path) -> bool {
    command.file_name().is_some_and(|name| DAEMON_CLIENTS.iter().any(|client| name == *client))
}

/// Returns whether the command defines its own default options for AddressSanitizer.
pub fn has_own_sanitizer_defaults(command: &Path) -> bool {
    let search = || {
        let data = &ReadCache::new(File::open(executed_file(command)?).ok()?);
        let sections = FileHeader64::<LittleEndian>::parse(data).ok()?.sections(LittleEndian, data).ok()?;
        let table = sections.symbols(LittleEndian, data, SHT_DYNSYM).ok()?;
        // The names are read at once, because the cache would make a system call for each.
        let names = sections.section(table.string_section()).ok()?.data(LittleEndian, data).ok()?;
        let mut names = names.split(|&byte| byte == 0);
        Some(names.any(|name| name == b"__asan_default_options"))
    };
    search() == Some(true)
}

/// Returns the file that is executed in the end. For a script, this is its interpreter.
fn executed_file(command: &Path) -> Option<PathBuf> {
    let chain = std::iter::successors(find_program(command), |script| interpreter_of(script));
    chain.take(MAX_NESTED_SCRIPTS + 1).last()
}

/// Finds an executable file as a shell would: a name without a slash is looked up in `PATH`.
fn find_program(command: &Path) -> Option<PathBuf> {
    let is_executable =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    if command.as_os_str().as_bytes().contains(&b'/') {
        return Some(command.to_owned()).filter(is_executable);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(command)).find(is_executable)
}

/// Returns the program that the `#!` line of a script names, or `None` if the file is not a script.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(MAX_SHEBANG_BYTES).read_to_end(&mut start).ok()?;
    let word = start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    find_program(OsStr::from_bytes(word).as_ref())
}

/// Returns whether the file's set-user-ID or set-group-ID bit would make it run as someone else.
fn changes_identity(file: &File) -> Option<bool> {
    let metadata = file.metadata().ok()?;
    let changes_user = metadata.mode() & libc::S_ISUID != 0 && metadata.uid() != getuid().as_raw();
    let changes_group = metadata.mode() & libc::S_ISGID != 0 && metadata.gid() != getgid().as_raw();
    Some(changes_user || changes_group)
}

/// Returns the cause if the file is an ELF program that cannot load a 64-bit shared library.
fn elf_obstacle(file: File) -> Option<&'static str> {
    let data = &ReadCache::new(file);
    if FileKind::parse(data).ok()? == FileKind::Elf32 {
        return Some("is a 32-bit program");
    }
    let segments =
        FileHeader64::<LittleEndian>::parse(data).ok()?.program_headers(LittleEndian, data).ok()?;
    let has_loader = segments.iter().any(|segment| segment.p_type(LittleEndian) == PT_INTERP);
    // The loader can be run as a program, and does preload then. Like a static program it names no loader, but
    // unlike one it has a `SONAME`.
    let mut dynamic_entries =
        segments.iter().filter_map(|segment| segment.dynamic(LittleEndian, data).ok()?).flatten();
    let is_loader = dynamic_entries.any(|entry| entry.d_tag(LittleEndian) == DT_SONAME);
    (!has_loader && !is_loader).then_some("is statically linked")
}
