//! Lets a build script link a shared library so that it loads under glibc 2.17 or later, and under musl. The shim and
//! the simulator's two libraries use it, because they are loaded into container images that aliquot did not build.
//!
//! An ordinary link records the symbol versions of the build machine's glibc, and depends on `libgcc_s`. If an image
//! lacks either, a preloaded library stops every program from starting. This crate avoids that in three ways:
//!
//! - It links against empty libraries that have glibc's names. No versions are recorded, so the loader binds each
//!   symbol to whichever C library it finds.
//! - It links GCC's unwinder statically, in place of `libgcc_s`.
//! - It adds the few functions that old glibc lacks (`newer.c`) and that musl lacks (`musl.c`).

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The libraries to depend on. Before glibc 2.34, `dlopen` and the thread functions were not in `libc.so.6`.
const GLIBC: [&str; 3] = ["libc.so.6", "libdl.so.2", "libpthread.so.0"];

/// Linker scripts that take the place of the libraries that Rust asks for with `-lc` and `-lgcc_s`.
const LINKER_SCRIPTS: [(&str, &str); 2] =
    [("libc.so", "INPUT(-l:libc_nonshared.a)"), ("libgcc_s.so", "INPUT(-lgcc_eh)")];

/// Links the package's `cdylib` portably, under the name `soname`. As in NVIDIA's libraries, its references to its own
/// exports are bound at link time, so another library that defines the same names cannot capture them.
pub fn link_as(soname: &str) {
    let dir = PathBuf::from(env::var_os("OUT_DIR").expect("this runs in a build script"));
    let write = |name: &str, text: &str| {
        fs::write(dir.join(name), text).expect("OUT_DIR can be written");
        dir.join(name)
    };
    let link_with = |argument: &dyn std::fmt::Display| println!("cargo::rustc-cdylib-link-arg={argument}");

    for (name, script) in LINKER_SCRIPTS {
        write(name, script);
    }
    link_with(&format!("-L{}", dir.display()));
    link_with(&format!("-Wl,-soname,{soname},-Bsymbolic,--no-as-needed"));
    for library in GLIBC {
        compile(
            &write("empty.c", ""),
            &["-shared", "-nostdlib", &format!("-Wl,-soname,{library}")],
            &dir.join(library),
        );
        link_with(&dir.join(library).display());
    }
    for (name, source) in [("newer", include_str!("newer.c")), ("musl", include_str!("musl.c"))] {
        let object = dir.join(name).with_extension("o");
        compile(&write(&format!("{name}.c"), source), &["-c"], &object);
        link_with(&object.display());
    }
    link_with(&"-Wl,--wrap=dlvsym,--wrap=__register_atfork");
}

fn compile(source: &Path, flags: &[&str], output: &Path) {
    let mut compiler = cc::Build::new().pic(true).get_compiler().to_command();
    let status =
        compiler.args(flags).arg("-o").args([output, source]).status().expect("a C compiler is installed");
    assert!(status.success(), "cannot build {}", output.display());
}
