//! Sizes and counts as people read and type them.

use crate::Bytes;

pub const KIB: Bytes = 1 << 10;
pub const MIB: Bytes = 1 << 20;
pub const GIB: Bytes = 1 << 30;

/// A size to about three figures: `450 KiB`, `1.25 GiB`.
pub fn size(bytes: Bytes) -> String {
    let mut value = bytes as f64;
    let mut unit = "B";
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"] {
        if value < 1023.5 {
            break;
        }
        value /= 1024.0;
        unit = larger;
    }
    let decimals = if value < 10.0 { 2 } else { usize::from(value < 100.0) };
    let text = format!("{value:.decimals$}");
    let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
    format!("{text} {unit}")
}

/// A whole number with its thousands set apart: `12,288`.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// A count with its noun: `1 step`, `600 steps`.
pub fn count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

/// Reads `5GB`, `5gib`, `1.5 G` or a number of bytes. `GB` means GiB, as on a graphics card.
pub fn parse_size(text: &str) -> Option<Bytes> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale = match unit.trim_start() {
        "" | "b" | "byte" | "bytes" => 1,
        "k" | "kb" | "kib" => KIB,
        "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => GIB,
        "t" | "tb" | "tib" => GIB << 10,
        _ => return None,
    };
    let bytes = digits.parse::<f64>().ok()? * scale as f64;
    (bytes < u64::MAX as f64).then_some(bytes.round() as Bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_well() {
        let texts = [0, 100, 460_800, 276_480_000, 5 * GIB / 4, MIB - 1].map(size);
        assert_eq!(texts, ["0 B", "100 B", "450 KiB", "264 MiB", "1.25 GiB", "1 MiB"]);
        assert_eq!([count(1, "step"), count(1_234_567, "step")], ["1 step", "1,234,567 steps"]);
    }

    #[test]
    fn sizes_parse_as_people_type_them() {
        assert_eq!(["5GB", "5gib", "5 GiB", " 5g"].map(parse_size), [Some(5 * GIB); 4]);
        assert_eq!(["", "-5GB", "5 parsecs", "1.2.3G", "99999999999T"].map(parse_size), [None; 5]);
    }
}
