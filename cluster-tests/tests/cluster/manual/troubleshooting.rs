//! Checks that the messages which `docs/troubleshooting.md` quotes are the product's real ones.
//!
//! The page quotes them in tables whose first column is "Message", and writes `…` for a part that varies.

use regex::Regex;

use super::markdown::Page;
use super::source::string_literals;

#[test]
fn every_quoted_message_is_in_the_source() {
    // This matches one or more adjacent placeholders of a format string, such as `{name:?}`.
    let placeholders = Regex::new(r"(\{[^{} ]*\})+").unwrap();
    let messages =
        Vec::from_iter(string_literals().iter().map(|text| placeholders.replace_all(text, "…").into_owned()));

    let page = Page::read("docs/troubleshooting.md");
    let mut quotes = Vec::from_iter(page.rows_about("Message").flat_map(|row| row.names()));
    assert!(quotes.len() > 30, "only {} quotes were found: have the tables changed?", quotes.len());
    quotes.retain(|quote| !messages.iter().any(|message| message.contains(quote)));
    assert!(quotes.is_empty(), "the source does not have these messages: {quotes:#?}");
}
