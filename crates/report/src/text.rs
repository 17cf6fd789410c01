//! Users' text made safe to show, and laid out in columns.

pub use textwrap::core::display_width as width;
use textwrap::{Options, WordSplitter};

/// `text` with whatever would command a terminal, or reorder what is shown, written as an escape.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '\t' => shown.push_str("    "),
            '\n' => shown.push_str("\\n"),
            '\r' => shown.push_str("\\r"),
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                shown.push_str(&format!("\\u{:04x}", letter as u32))
            }
            _ if letter.is_control() => shown.push_str(&format!("\\x{:02x}", letter as u32)),
            _ => shown.push(letter),
        }
    }
    shown
}

/// Like [`printable`], but line ends and tabs stay, as a patch needs.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(|line| line.split('\t').map(printable).collect::<Vec<_>>().join("\t") + "\n").collect()
}

/// Printable lines of at most `columns`. Words stay whole, so that a path can be copied,
/// and a size stays with its unit.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let options = Options::new(columns.max(1)).break_words(false).word_splitter(WordSplitter::NoHyphenation);
    let tie = |text: String, unit: &str| text.replace(&format!(" {unit}"), &format!("\u{a0}{unit}"));
    let tied = ["KiB", "MiB", "GiB", "TiB"].into_iter().fold(printable(text), tie);
    textwrap::wrap(&tied, options).into_iter().map(|line| line.replace('\u{a0}', " ")).collect()
}

/// The start of printable `text`, within `columns`.
pub fn shorten(text: &str, columns: usize) -> String {
    if width(text) <= columns {
        return text.to_owned();
    }
    let mut used = 1;
    let fits = |letter: &char| {
        used += width(letter.encode_utf8(&mut [0; 4]));
        used <= columns
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

/// `text` followed by enough spaces to fill `columns`.
pub fn pad(text: &str, columns: usize) -> String {
    format!("{text}{}", " ".repeat(columns.saturating_sub(width(text))))
}
