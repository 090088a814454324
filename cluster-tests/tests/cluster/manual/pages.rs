//! Checks on the manual as a whole: its links, its table of contents, and the tests and versions that it names.

use std::fs;

use cluster_tests::yaml_objects;
use ld_preload_tests::repository;

use super::markdown::Page;
use super::source::files;

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_exist() {
    let mut broken = Vec::new();
    for page in files(repository(), "md").iter().map(Page::read) {
        for link in page.links.iter().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || Page::read(target).has_anchor(anchor)) {
                broken.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links are broken: {broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md");
    let mut pages = files(&repository().join("docs"), "md");
    pages.extend(["CONTRIBUTING.md", "CHANGELOG.md"].map(|name| repository().join(name)));
    pages.retain(|page| !readme.links.iter().any(|link| repository().join(link) == *page));
    assert!(pages.is_empty(), "the README does not link to {pages:#?}");
}

#[test]
fn ci_runs_the_readmes_test_command() {
    let first_block = Page::read("README.md").blocks.remove(0).text;
    let line = first_block.lines().find(|line| line.ends_with("# the tests")).expect("a test command");
    let command = line.trim_end_matches("# the tests").trim();
    let script = fs::read_to_string(repository().join(".ci/run")).unwrap();
    assert!(script.lines().any(|line| line == command), ".ci/run does not run `{command}`");
}

#[test]
fn every_test_behind_a_promise_exists() {
    let sources =
        String::from_iter(files(repository(), "rs").iter().map(|path| fs::read_to_string(path).unwrap()));
    let page = fs::read_to_string(repository().join("docs/guarantees.md")).unwrap();
    // A test's name is a sentence, so it has more underscores than any other name between backticks.
    let names =
        Vec::from_iter(page.split('`').skip(1).step_by(2).filter(|code| code.matches('_').count() > 3));
    let missing = Vec::from_iter(names.iter().filter(|name| !sources.contains(&format!("fn {name}("))));
    assert!(names.len() > 20 && missing.is_empty(), "{missing:?}");
}

#[test]
fn the_chart_has_the_workspaces_version() {
    let chart = &yaml_objects(&fs::read_to_string(repository().join("chart/Chart.yaml")).unwrap())[0];
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}
