//! Where a block of any dialect says that its image is.

use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source<'a> {
    /// A data URL, or base64 alone.
    Inline(&'a str),
    Url(&'a str),
    /// What follows `file://`.
    File(&'a str),
    /// Such as the id of a file on a vendor's servers.
    Unknown,
}

impl<'a> Source<'a> {
    /// None if the block is not an image.
    pub fn of(block: &'a Map<String, Value>) -> Option<Self> {
        let place = match block.get("type")?.as_str()? {
            "image_url" | "input_image" => block.get("image_url").map(|inner| inner.get("url").unwrap_or(inner)),
            "image" => block.get("source").and_then(|source| source.get("data").or(source.get("url"))),
            _ => return None,
        };
        Some(place.and_then(Value::as_str).map_or(Self::Unknown, Self::parse))
    }

    fn parse(text: &'a str) -> Self {
        let after = |scheme: &str| {
            text.split_at_checked(scheme.len())
                .filter(|split| split.0.eq_ignore_ascii_case(scheme))
                .map(|split| split.1)
        };
        match after("file://") {
            Some(path) => Self::File(path),
            None if after("http://").or(after("https://")).is_some() => Self::Url(text),
            None => Self::Inline(text),
        }
    }
}

/// Of the images in a request, or in any part of one.
fn for_each_source<'a>(object: &'a Map<String, Value>, visit: &mut dyn FnMut(Source<'a>)) {
    if let Some(source) = Source::of(object) {
        return visit(source);
    }
    let items = object.values().flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    items.filter_map(Value::as_object).for_each(|inner| for_each_source(inner, visit));
}

/// How much of a request's text is images.
pub fn inline_bytes(request: &Map<String, Value>) -> usize {
    let mut bytes = 0;
    for_each_source(request, &mut |source| {
        if let Source::Inline(text) = source {
            bytes += text.len();
        }
    });
    bytes
}

/// Whether reading a request may wait for another server.
pub fn names_url(request: &Map<String, Value>) -> bool {
    let mut found = false;
    for_each_source(request, &mut |source| found |= matches!(source, Source::Url(_)));
    found
}
