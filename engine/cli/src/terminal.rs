//! Text from files and from the network, made safe to print.

/// `text` with its control characters written as escapes, so that a terminal obeys none of them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        // These reorder the text around them.
        let is_bidirectional = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || is_bidirectional { shown.extend(letter.escape_debug()) } else { shown.push(letter) }
    }
    shown
}
