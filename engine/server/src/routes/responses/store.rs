//! Earlier responses and their items, for `previous_response_id` and `item_reference`. They are kept in memory only.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;

const MAX_BYTES: usize = 128 << 20;
/// For an entry's id and its places in the tables.
const ENTRY_BYTES: usize = 256;

/// Holds lists of items as JSON text, under ids that cannot be guessed. The oldest go first.
#[derive(Default)]
pub struct Store(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<str>>,
    order: VecDeque<String>,
    bytes: usize,
}

impl Store {
    /// `id` must be new.
    pub fn insert(&self, id: &str, items: String) {
        let entries = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.bytes += ENTRY_BYTES + items.len();
        entries.by_id.insert(id.into(), items.into());
        entries.order.push_back(id.into());
        while entries.bytes > MAX_BYTES
            && let Some(oldest) = entries.order.pop_front()
        {
            entries.bytes -= entries.by_id.remove(&oldest).map_or(0, |items| ENTRY_BYTES + items.len());
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<str>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).by_id.get(id).cloned()
    }

    /// Keeps each item of a response's output, and the conversation that ends with them. `history` is a JSON list.
    pub fn keep(&self, response: &Value, history: &str) {
        let mut conversation = history.strip_suffix(']').unwrap_or(history).to_owned();
        for item in response["output"].as_array().into_iter().flatten() {
            self.insert(item["id"].as_str().unwrap_or_default(), format!("[{item}]"));
            let comma = if conversation == "[" { "" } else { "," };
            conversation += &format!("{comma}{item}");
        }
        self.insert(response["id"].as_str().unwrap_or_default(), conversation + "]");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_entries_make_room() {
        let store = Store::default();
        (0..20).for_each(|id| store.insert(&id.to_string(), " ".repeat(8 << 20)));
        let kept: Vec<_> = (0..20).filter(|id| store.get(&id.to_string()).is_some()).collect();
        assert_eq!(kept, (5..20).collect::<Vec<_>>());
    }
}
