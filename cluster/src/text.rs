//! Makes text from outside safe to show. Names, annotations and other programs' errors end up in logs, Events,
//! warnings and metrics, where a control character could forge a line or drive the reader's terminal.

/// Returns at most `max_chars` characters of `text`, with each control character written as an escape such as `\n`.
pub fn printable(text: &str, max_chars: usize) -> String {
    let mut shown = String::new();
    for character in text.chars().take(max_chars) {
        // These are Unicode's line separators, and the marks that reorder the text around them.
        let is_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || is_layout {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    if let Some((end, _)) = shown.char_indices().nth(max_chars) {
        shown.truncate(end);
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_other_text_is_kept() {
        assert_eq!(printable("a\n\u{1b}[2J\u{9b}\u{202e}é\"", 99), r#"a\n\u{1b}[2J\u{9b}\u{202e}é""#);
        assert_eq!(printable("éé\n\n", 5), r"éé\n\");
    }
}
