//! The checker finds the circles in small example crates, and none where there is none.

use std::fs;

/// Returns the imports that form circles in a crate of these files.
fn circles(files: &[(&str, &str)]) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let imports = architecture_tests::imports(&dir.path().join("lib.rs"));
    let name =
        |import: &architecture_tests::Import| format!("{}>{}", import.from.join("/"), import.to.join("/"));
    architecture_tests::circles(&imports).into_iter().map(name).collect()
}

/// Returns the circles in a crate where `a` imports `b`, and `b` also has this code.
fn circles_with(code: &str) -> Vec<String> {
    circles(&[
        ("lib.rs", "#[macro_use] mod a; mod b; pub use a::A as Renamed;"),
        ("a.rs", "use crate::b::B; pub struct A; macro_rules! shout { () => {} } define!(Made);"),
        ("b.rs", &format!("pub struct B; {code}")),
    ])
}

#[test]
fn every_way_to_name_an_item_closes_a_circle() {
    for code in [
        "use crate::a::A;",
        "use super::a::{self}; fn f() { a::A; }",
        "use crate::Renamed;",
        "use crate::a::*; fn f(_: A) {}",
        "use crate::a::Made;",
        "pub use crate::a::A; fn f(_: A) {}",
        "fn f() { crate::a::A::<u8>::new(); }",
        "fn f() { use crate::a::{A, Made}; }",
        "fn f() { println!(\"{:?}\", super::a::A); }",
        "fn f() { shout!(); }",
        "macro_rules! m { () => { $crate::a::A } }",
        "mod inline { use crate::a::A; }",
    ] {
        assert_eq!(circles_with(code), ["a>b", "b>a"], "{code}");
    }
}

#[test]
fn tests_comments_and_lookalikes_close_no_circle() {
    for code in [
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "/// See [`crate::a::A`].\nfn f() {}",
        "use std::fmt::A; fn f(a: A) { a.shout; }",
        "pub use crate::a::A;",
    ] {
        assert_eq!(circles_with(code), [""; 0], "{code}");
    }
}

#[test]
fn two_folders_that_import_each_other_are_a_circle() {
    let found = circles(&[
        ("lib.rs", "mod x; mod y;"),
        ("x/mod.rs", "pub mod low; pub mod high;"),
        ("x/low.rs", "pub struct Low;"),
        ("x/high.rs", "use crate::y::Middle;"),
        ("y.rs", "use crate::x::low::Low; pub struct Middle;"),
    ]);
    assert_eq!(found, ["x/high>y", "y>x/low"]);
}

#[test]
fn a_parent_and_its_child_can_be_a_circle() {
    let found = circles(&[
        ("lib.rs", "mod child; pub struct Shared; fn main() { child::run(); }"),
        ("child.rs", "use super::Shared; pub fn run() {}"),
    ]);
    assert_eq!(found, [">child", "child>"]);
}
