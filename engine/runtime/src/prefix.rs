//! Prefixes that have been computed, kept for later requests.
//!
//! An entry holds its pages. Full pages are shared and never written again. Its last page may be partly full: the
//! sequence that made it may go on appending there, and every other copies it. Attention's cache can be cut anywhere,
//! but recurrent state cannot, so an entry with a snapshot serves only prompts that contain all of it.

use pronghorn_model::{PAGE_TOKENS, Snapshot};

use crate::pages::{Holder, Pages};

/// Bounds the search and the memory of the token lists.
const MAX_ENTRIES: usize = 1024;

pub struct Entry {
    pub tokens: Vec<u32>,
    pub pages: Vec<u32>,
    pub snapshot: Option<Snapshot>,
}

#[derive(Default)]
pub struct Match {
    /// An entry, and how many of its tokens can be taken over.
    pub usable: Option<(usize, usize)>,
    /// The most tokens in common with any entry, usable or not.
    pub common: usize,
}

#[derive(Default)]
pub struct PrefixCache {
    /// The least recently used first.
    entries: Vec<Entry>,
}

impl PrefixCache {
    pub fn find(&self, tokens: &[u32]) -> Match {
        let mut found = Match::default();
        for (index, entry) in self.entries.iter().enumerate() {
            let common = entry.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
            found.common = found.common.max(common);
            let usable = entry.snapshot.is_none() || common == entry.tokens.len();
            if usable && common > found.usable.map_or(0, |(_, length)| length) {
                found.usable = Some((index, common));
            }
        }
        found
    }

    pub fn entry(&self, index: usize) -> &Entry {
        &self.entries[index]
    }

    /// Marks an entry as just used, which changes the indices.
    pub fn touch(&mut self, index: usize) {
        self.entries[index..].rotate_left(1);
    }

    /// Drops old entries until one more fits among `snapshots`.
    pub fn make_room(&mut self, snapshots: usize, pages: &mut Pages) {
        while self.entries.len() >= snapshots.clamp(1, MAX_ENTRIES) {
            pages.release(&self.entries.remove(0).pages, Holder::Cache);
        }
    }

    pub fn insert(&mut self, entry: Entry, pages: &mut Pages) {
        pages.hold(&entry.pages, Holder::Cache);
        let covered = |old: &mut Entry| old.snapshot.is_none() && entry.tokens.starts_with(&old.tokens);
        self.entries.extract_if(.., covered).for_each(|old| pages.release(&old.pages, Holder::Cache));
        self.entries.push(entry);
    }

    /// Gives up the oldest entry that would free a page, or only its last page if it can be cut.
    pub fn shrink(&mut self, pages: &mut Pages) -> bool {
        let helps = |entry: &Entry| entry.pages.iter().rev().any(|&page| pages.idle(&[page]) == 1);
        let Some(index) = self.entries.iter().position(helps) else { return false };
        let entry = &mut self.entries[index];
        let kept = if entry.snapshot.is_some() { 0 } else { entry.pages.len() - 1 };
        pages.release(&entry.pages.split_off(kept), Holder::Cache);
        entry.tokens.truncate(kept * PAGE_TOKENS);
        if kept == 0 {
            self.entries.remove(index);
        }
        true
    }
}
