//! Earlier responses and their items, for `previous_response_id` and `item_reference`. They are kept in memory only.
//!
//! Each response of a conversation has all the items before it, screenshots included, so equal items are kept once.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;
use sha2::{Digest, Sha256};

const MAX_BYTES: usize = 128 << 20;
/// For a list's id or an item's digest, and its places in the tables.
const ENTRY_BYTES: usize = 256;

pub struct Item {
    pub json: String,
    digest: [u8; 32],
}

impl Item {
    pub fn new(item: &Value) -> Arc<Self> {
        let mut json = item.to_string();
        json.shrink_to_fit();
        Self { digest: Sha256::digest(&json).into(), json }.into()
    }

    pub fn memory_bytes(&self) -> usize {
        ENTRY_BYTES + self.json.len()
    }
}

pub struct List {
    pub items: Vec<Arc<Item>>,
    /// Of all their JSON.
    pub text_bytes: usize,
}

impl List {
    /// Without its items.
    fn memory_bytes(&self) -> usize {
        ENTRY_BYTES + size_of_val(&self.items[..])
    }
}

/// Holds lists of items under ids that cannot be guessed. The oldest go first.
#[derive(Default)]
pub struct Store(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<List>>,
    order: VecDeque<String>,
    /// By digest, each with how many times the lists have it.
    items: HashMap<[u8; 32], (Arc<Item>, usize)>,
    bytes: usize,
}

impl Entries {
    /// Returns the copy that is kept.
    fn share(&mut self, item: &Arc<Item>) -> Arc<Item> {
        let (kept, uses) = self.items.entry(item.digest).or_insert_with(|| {
            self.bytes += item.memory_bytes();
            (item.clone(), 0)
        });
        *uses += 1;
        kept.clone()
    }

    fn remove(&mut self, id: &str) {
        let Some(list) = self.by_id.remove(id) else { return };
        self.bytes -= list.memory_bytes();
        for item in &list.items {
            if let Entry::Occupied(kept) = self.items.entry(item.digest).and_modify(|(_, uses)| *uses -= 1)
                && kept.get().1 == 0
            {
                self.bytes -= kept.remove().0.memory_bytes();
            }
        }
    }
}

impl Store {
    /// `id` must be new.
    fn insert(&self, id: &str, items: &[Arc<Item>]) {
        let entries = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let text_bytes = items.iter().map(|item| item.json.len()).sum();
        let list = List { items: items.iter().map(|item| entries.share(item)).collect(), text_bytes };
        entries.bytes += list.memory_bytes();
        entries.by_id.insert(id.into(), list.into());
        entries.order.push_back(id.into());
        while entries.bytes > MAX_BYTES
            && let Some(oldest) = entries.order.pop_front()
        {
            entries.remove(&oldest);
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<List>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).by_id.get(id).cloned()
    }

    /// Keeps each item of a response's output, and the conversation that ends with them.
    pub fn keep(&self, response: &Value, history: &[Arc<Item>]) {
        let mut conversation = history.to_vec();
        for output in response["output"].as_array().into_iter().flatten() {
            let item = Item::new(output);
            self.insert(output["id"].as_str().unwrap_or_default(), std::slice::from_ref(&item));
            conversation.push(item);
        }
        self.insert(response["id"].as_str().unwrap_or_default(), &conversation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 8 MiB. Those of one number are equal.
    fn item(number: u8) -> Arc<Item> {
        Item { json: " ".repeat(8 << 20), digest: [number; 32] }.into()
    }

    fn kept(store: &Store) -> Vec<u8> {
        (0..20).filter(|id: &u8| store.get(&id.to_string()).is_some()).collect()
    }

    #[test]
    fn the_oldest_entries_make_room() {
        let store = Store::default();
        (0..20).for_each(|id| store.insert(&id.to_string(), &[item(id)]));
        assert_eq!(kept(&store), Vec::from_iter(5..20));
    }

    #[test]
    fn an_item_that_every_turn_sends_again_counts_once_and_goes_with_its_last_list() {
        let store = Store::default();
        (0..20).for_each(|id| store.insert(&id.to_string(), &[item(100), item(101)]));
        assert_eq!(kept(&store).len(), 20);
        let [first, last] = ["0", "19"].map(|id| store.get(id).unwrap());
        assert!(Arc::ptr_eq(&first.items[0], &last.items[0]));

        (0..15).for_each(|number| store.insert(&format!("other {number}"), &[item(number)]));
        assert!(kept(&store).is_empty() && store.get("other 0").is_some());
    }
}
