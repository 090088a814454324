//! Reads a page of the manual into the parts that the tests examine: headings, links, tables and code blocks.

use std::fs;
use std::path::{Path, PathBuf};

use ld_preload_tests::repository;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// A parsed Markdown file.
#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    pub headings: Vec<String>,
    /// The targets of its links and pictures.
    pub links: Vec<String>,
    /// The rows of all its tables, without the header rows.
    pub rows: Vec<Row>,
    pub blocks: Vec<CodeBlock>,
}

/// One row of a table.
pub struct Row {
    /// The nearest heading above the table.
    pub heading: String,
    /// The title of the table's first column.
    pub subject: String,
    pub cells: Vec<Cell>,
}

/// One cell of a table.
#[derive(Default)]
pub struct Cell {
    /// All its text, without the markup.
    pub text: String,
    /// The parts of the text that are between backticks.
    pub code: Vec<String>,
}

/// A fenced code block.
pub struct CodeBlock {
    /// The words after the opening fence, such as `console live`.
    pub info: String,
    pub text: String,
}

impl Page {
    /// Reads a page. A relative path starts at the root of the repository.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let mut page = Self { path: repository().join(path), ..Self::default() };
        let markdown = fs::read_to_string(&page.path).unwrap();
        // `current` collects the text of the heading, cell or code block that is being read.
        let (mut current, mut cells) = (Cell::default(), Vec::new());
        let (mut subject, mut info) = (String::new(), String::new());
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. } | Tag::TableCell) => current = Cell::default(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    current = Cell::default();
                    info = match kind {
                        CodeBlockKind::Fenced(words) => words.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::Text(text) => current.text += &text,
                Event::Code(code) => {
                    current.text += &code;
                    current.code.push(code.into_string());
                }
                Event::End(TagEnd::Heading(_)) => page.headings.push(current.text.clone()),
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push(CodeBlock { info: info.clone(), text: current.text.clone() });
                }
                Event::End(TagEnd::TableCell) => cells.push(std::mem::take(&mut current)),
                Event::End(TagEnd::TableHead) => subject = std::mem::take(&mut cells).remove(0).text,
                Event::End(TagEnd::TableRow) => page.rows.push(Row {
                    heading: page.headings.last().cloned().unwrap_or_default(),
                    subject: subject.clone(),
                    cells: std::mem::take(&mut cells),
                }),
                _ => {}
            }
        }
        page
    }

    /// Returns the rows of every table whose first column has this title.
    pub fn rows_about(&self, subject: &str) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.subject == subject)
    }

    /// Says whether a heading has this anchor, by GitHub's rules.
    pub fn has_anchor(&self, anchor: &str) -> bool {
        let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        let anchor_of = |heading: &str| {
            String::from_iter(heading.to_lowercase().replace(' ', "-").chars().filter(is_kept))
        };
        self.headings.iter().any(|heading| anchor_of(heading) == anchor)
    }
}

impl Row {
    /// Returns what the first cell has between backticks.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.cells[0].code.iter().map(String::as_str)
    }

    /// Returns the text of the last cell, where the reference gives a default.
    pub fn last_cell(&self) -> &str {
        &self.cells.last().expect("a row has a cell").text
    }
}
