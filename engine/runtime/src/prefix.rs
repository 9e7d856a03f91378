//! Prefixes that have been computed, kept for later requests.
//!
//! An entry holds its pages. Full pages are shared and never written again. Its last page may be partly full: the
//! sequence that made it may go on appending there, and every other copies it. Attention's cache can be cut anywhere,
//! but recurrent state cannot, so an entry with a snapshot serves only prompts that contain all of it.
//!
//! Entries are found by hash. Each full page's hash covers its tokens and the hash of the page before, so one lookup
//! for each page of a prompt finds the entries that share it, however many they are.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

use pronghorn_model::{Images, PAGE_TOKENS, Snapshot};

use crate::pages::{Holder, Pages};

/// Bounds the memory of the token lists.
const MAX_ENTRIES: usize = 1024;

pub type EntryId = u64;

/// Stands for a whole number of pages from the start of a sequence.
type PrefixHash = u64;
const EMPTY_PREFIX: PrefixHash = 0;

/// No token has this bit.
const IMAGE_MARK: u32 = 1 << 31;
/// Nor has any token one of the bits from here on.
const TAG_SHIFT: u32 = 24;

/// How many tokens both begin with.
pub fn common_length(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

/// The start of a sequence, as the cache compares it.
pub struct Prefix {
    /// All images have the same placeholders, so here those are replaced by the words of each image's id, marked.
    tokens: Vec<u32>,
    /// Where each image starts, and its whole id.
    images: Vec<(usize, [u8; 32])>,
}

impl Prefix {
    pub fn new(tokens: &[u32], images: &Images) -> Self {
        let mut prefix = Self { tokens: tokens.to_vec(), images: Vec::new() };
        for placed in images.iter().take_while(|placed| placed.start < tokens.len()) {
            let words = placed.image.id().as_chunks().0.iter().cycle().take(placed.image.tokens());
            for (token, &word) in prefix.tokens[placed.start..].iter_mut().zip(words) {
                *token = IMAGE_MARK | u32::from_le_bytes(word);
            }
            prefix.images.push((placed.start, *placed.image.id()));
        }
        prefix
    }

    /// Lets the tokens from `start` on match only those of prefixes with the same tag, which must be from 1 to 127.
    pub fn tag(&mut self, start: usize, tag: u32) {
        self.tokens.iter_mut().skip(start).for_each(|token| *token ^= tag << TAG_SHIFT);
    }

    pub fn common_length(&self, other: &Self) -> usize {
        common_length(&self.tokens, &other.tokens)
    }

    /// Whether both begin with the same `length` tokens, of the same images.
    fn agrees(&self, other: &Self, length: usize) -> bool {
        let [own, others] = [self, other].map(|prefix| prefix.images.iter().take_while(|(start, _)| *start < length));
        self.tokens[..length] == other.tokens[..length] && own.eq(others)
    }
}

pub struct Entry {
    pub prefix: Prefix,
    pub pages: Vec<u32>,
    pub snapshot: Option<Snapshot>,
}

struct Stored {
    entry: Entry,
    /// `hashes[k]` stands for the entry's first `k` full pages, from none to all.
    hashes: Vec<PrefixHash>,
}

#[derive(Default)]
pub struct Match {
    /// An entry, and how many of its tokens can be taken over.
    pub usable: Option<(EntryId, usize)>,
    /// The most tokens in common with any entry, usable or not.
    pub common: usize,
    /// The tokens that were hashed or compared to find this.
    pub tokens_read: usize,
}

#[derive(Default)]
struct Index(HashMap<PrefixHash, BTreeSet<EntryId>>);

impl Index {
    fn add(&mut self, hash: PrefixHash, id: EntryId) {
        self.0.entry(hash).or_default().insert(id);
    }

    fn remove(&mut self, hash: PrefixHash, id: EntryId) {
        let Some(ids) = self.0.get_mut(&hash) else { return };
        ids.remove(&id);
        if ids.is_empty() {
            self.0.remove(&hash);
        }
    }

    fn get(&self, hash: PrefixHash) -> impl Iterator<Item = EntryId> {
        self.0.get(&hash).into_iter().flatten().copied()
    }
}

#[derive(Default)]
pub struct PrefixCache {
    entries: HashMap<EntryId, Stored>,
    /// The least recently used first.
    by_use: Vec<EntryId>,
    /// The entries that begin with a prefix.
    containing: Index,
    /// The entries whose full pages are exactly a prefix.
    ending_at: Index,
    /// Keyed at random, so that no client can aim at a collision.
    hasher: RandomState,
    next_id: EntryId,
}

impl PrefixCache {
    pub fn find(&self, prefix: &Prefix) -> Match {
        let tokens = &prefix.tokens;
        let known: Vec<_> = self.hashes(tokens).take_while(|hash| self.containing.0.contains_key(hash)).collect();
        let mut found = Match { tokens_read: known.len() * PAGE_TOKENS, ..Match::default() };
        let Some(&deepest) = known.last() else { return found };

        // The entries that share the most pages differ from `tokens` within the next page.
        let furthest = self.containing.get(deepest).map(|id| (known.len() - 1, id));
        // An entry with a snapshot may be the best though it ends earlier.
        let earlier = known[..known.len() - 1].iter().enumerate().rev();
        let earlier = earlier.flat_map(|(pages, &hash)| self.ending_at.get(hash).map(move |id| (pages, id)));
        for (shared_pages, id) in furthest.chain(earlier) {
            let start = shared_pages * PAGE_TOKENS;
            let best = found.usable.map_or(0, |(_, length)| length);
            if best >= start + PAGE_TOKENS {
                break;
            }
            let entry = self.entry(id);
            let matching = common_length(&entry.prefix.tokens[start..], &tokens[start..]);
            let common = start + matching;
            found.tokens_read += matching + 1;
            found.common = found.common.max(common);
            if common > best && (entry.snapshot.is_none() || common == entry.prefix.tokens.len()) {
                found.usable = Some((id, common));
            }
        }

        // A collision must cost a miss, and never a wrong answer.
        found.tokens_read += found.usable.map_or(0, |(_, length)| length);
        found.usable = found.usable.filter(|&(id, length)| self.entry(id).prefix.agrees(prefix, length));
        found
    }

    /// For each number of full pages of `tokens`, from none to all.
    fn hashes(&self, tokens: &[u32]) -> impl Iterator<Item = PrefixHash> {
        let chained = tokens.chunks_exact(PAGE_TOKENS).scan(EMPTY_PREFIX, |hash, page| {
            *hash = self.hasher.hash_one((*hash, page));
            Some(*hash)
        });
        std::iter::once(EMPTY_PREFIX).chain(chained)
    }

    pub fn entry(&self, id: EntryId) -> &Entry {
        &self.entries[&id].entry
    }

    /// Marks an entry as just used.
    pub fn touch(&mut self, id: EntryId) {
        self.by_use.retain(|&other| other != id);
        self.by_use.push(id);
    }

    /// Drops old entries until one more fits among `snapshots`.
    pub fn make_room(&mut self, snapshots: usize, pages: &mut Pages) {
        while self.entries.len() >= snapshots.clamp(1, MAX_ENTRIES) {
            self.remove(self.by_use[0], pages);
        }
    }

    /// Adds an entry, and drops those that it makes needless.
    pub fn insert(&mut self, entry: Entry, pages: &mut Pages) {
        pages.hold(&entry.pages, Holder::Cache);
        let hashes: Vec<_> = self.hashes(&entry.prefix.tokens).collect();
        let is_covered = |id: &EntryId| {
            let old = self.entry(*id);
            let last_page = old.prefix.tokens.len() / PAGE_TOKENS * PAGE_TOKENS;
            old.snapshot.is_none() && entry.prefix.tokens[last_page..].starts_with(&old.prefix.tokens[last_page..])
        };
        let covered: Vec<_> = hashes.iter().flat_map(|&hash| self.ending_at.get(hash)).filter(is_covered).collect();
        for old in covered {
            self.remove(old, pages);
        }

        let id = self.next_id;
        self.next_id += 1;
        for &hash in &hashes {
            self.containing.add(hash, id);
        }
        self.ending_at.add(hashes[hashes.len() - 1], id);
        self.by_use.push(id);
        self.entries.insert(id, Stored { entry, hashes });
    }

    fn remove(&mut self, id: EntryId, pages: &mut Pages) {
        let Some(Stored { entry, hashes }) = self.entries.remove(&id) else { return };
        pages.release(&entry.pages, Holder::Cache);
        for &hash in &hashes {
            self.containing.remove(hash, id);
        }
        self.ending_at.remove(hashes[hashes.len() - 1], id);
        self.by_use.retain(|&other| other != id);
    }

    /// Gives up the oldest entry that would free a page, or only its last page if it can be cut.
    pub fn shrink(&mut self, pages: &mut Pages) -> bool {
        // A sequence that holds a page holds all those before it, so an entry's last page is the first to be idle.
        let helps = |id: &EntryId| self.entry(*id).pages.last().is_some_and(|&page| pages.idle(&[page]) == 1);
        let Some(id) = self.by_use.iter().copied().find(helps) else { return false };
        let Some(Stored { entry, hashes }) = self.entries.get_mut(&id) else { return false };
        let kept = entry.pages.len() - 1;
        if kept == 0 || entry.snapshot.is_some() {
            self.remove(id, pages);
            return true;
        }
        pages.release(&entry.pages.split_off(kept), Holder::Cache);
        entry.prefix.tokens.truncate(kept * PAGE_TOKENS);
        self.ending_at.remove(hashes[hashes.len() - 1], id);
        for hash in hashes.drain(kept + 1..) {
            self.containing.remove(hash, id);
        }
        self.ending_at.add(hashes[kept], id);
        true
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;

    #[test]
    fn a_lookup_finds_what_comparing_every_entry_finds() {
        for (seed, recurrent) in [(1, false), (2, true)] {
            let mut random = Random::new(seed);
            let (mut cache, mut pages) = (PrefixCache::default(), Pages::new(1000));
            let mut hits = 0;
            for _ in 0..3000 {
                // Mostly zeros, so that sequences part from each other at any depth.
                let length = 1 + random.below(5 * PAGE_TOKENS);
                let tokens: Vec<u32> = (0..length).map(|_| u32::from(random.below(150) == 0)).collect();
                let (mut common, mut usable) = (0, 0);
                for Stored { entry, .. } in cache.entries.values() {
                    let same = entry.prefix.tokens.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
                    common = common.max(same);
                    usable = usable.max(if recurrent && same < entry.prefix.tokens.len() { 0 } else { same });
                }
                let prefix = Prefix::new(&tokens, Images::NONE);
                let found = cache.find(&prefix);
                assert_eq!((found.common, found.usable.map_or(0, |(_, length)| length)), (common, usable));
                hits += usize::from(usable > PAGE_TOKENS);

                cache.make_room(40, &mut pages);
                let held: Vec<_> = (0..length.div_ceil(PAGE_TOKENS)).map(|_| pages.take().unwrap()).collect();
                let snapshot = recurrent.then(|| Snapshot::new(()));
                cache.insert(Entry { prefix, pages: held.clone(), snapshot }, &mut pages);
                pages.release(&held, Holder::Sequence);
                if random.below(2) == 0 {
                    cache.shrink(&mut pages);
                }
            }
            while cache.shrink(&mut pages) {}
            assert!(hits > 500, "{hits}");
            assert_eq!((pages.free(), cache.containing.0.len(), cache.ending_at.0.len()), (1000, 0, 0));
        }
    }
}
