//! How byte-level vocabularies spell bytes.

/// The character that stands for each byte: itself if it is visible, and otherwise the next from U+0100 on.
pub fn byte_alphabet() -> [char; 256] {
    let mut stand_ins = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        visible @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => char::from(visible),
        _ => stand_ins.next().unwrap_or_default(),
    })
}
