//! Where a schema's `$ref`s lead. A reference that llguidance might follow elsewhere is refused, as its cost is unknown.

use std::collections::HashMap;

use serde_json::Value;

use crate::Error;

pub struct References<'a> {
    root: &'a Value,
    /// By `$id`, or by `#` and `$anchor`. None if two schemas have the name.
    named: HashMap<String, Option<&'a Value>>,
    /// Whether a schema with an `$id` of its own has a reference that is relative to it.
    has_inner_base: bool,
    /// The objects that have a reference somewhere inside. No chain of references passes through more.
    pub links: usize,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        let mut references = Self { root, named: HashMap::new(), has_inner_base: false, links: 0 };
        references.visit(root, false);
        references
    }

    /// Says whether `value` has a reference.
    fn visit(&mut self, value: &'a Value, mut under_inner_id: bool) -> bool {
        let Value::Object(entries) = value else {
            let items = value.as_array().into_iter().flatten();
            return items.filter(|item| self.visit(item, under_inner_id)).count() > 0;
        };
        let id = value["$id"].as_str().or(value["id"].as_str());
        let anchor = value["$anchor"].as_str().map(|anchor| format!("#{anchor}"));
        for name in id.map(String::from).into_iter().chain(anchor) {
            self.named.entry(name).and_modify(|target| *target = None).or_insert(Some(value));
        }
        under_inner_id |= !std::ptr::eq(value, self.root) && id.is_some_and(|id| !id.starts_with('#'));
        let reference = value["$ref"].as_str();
        self.has_inner_base |= under_inner_id && reference.is_some_and(|reference| reference.starts_with('#'));
        let inner = entries.values().filter(|entry| self.visit(entry, under_inner_id)).count();
        let refers = reference.is_some() || inner > 0;
        self.links += usize::from(refers);
        refers
    }

    pub fn resolve(&self, reference: &str) -> Result<&'a Value, Error> {
        let own_id = self.root["$id"].as_str().filter(|id| !id.starts_with('#')).unwrap_or_default();
        let local = reference.strip_prefix(own_id).filter(|rest| rest.starts_with('#')).unwrap_or(reference);
        let target = match local.strip_prefix('#') {
            Some(_) if self.has_inner_base => None,
            Some(pointer) if pointer.is_empty() || pointer.starts_with('/') => {
                self.root.pointer(&percent_encoding::percent_decode_str(pointer).decode_utf8_lossy())
            }
            _ => self.named.get(local).copied().flatten(),
        };
        let unknown = || Error::Grammar(format!("$ref {reference:.100} does not lead to one place in the same schema"));
        target.ok_or_else(unknown)
    }
}
