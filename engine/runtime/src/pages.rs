//! Who holds each page of the attention cache.

#[derive(Clone, Copy)]
pub enum Holder {
    Sequence,
    /// Gives pages up on demand.
    Cache,
}

pub struct Pages {
    /// For each page, by `Holder`.
    holders: Vec<[u32; 2]>,
    free: Vec<u32>,
    in_sequences: usize,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { holders: vec![[0; 2]; count], free: (0..count as u32).rev().collect(), in_sequences: 0 }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// The pages that are free, or would be if the cache were emptied.
    pub fn available(&self) -> usize {
        self.holders.len() - self.in_sequences
    }

    /// How many of `pages` count as available.
    pub fn idle(&self, pages: &[u32]) -> usize {
        pages.iter().filter(|&&page| self.holders[page as usize][Holder::Sequence as usize] == 0).count()
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().inspect(|&page| self.hold(&[page], Holder::Sequence))
    }

    pub fn hold(&mut self, pages: &[u32], holder: Holder) {
        self.in_sequences += if matches!(holder, Holder::Sequence) { self.idle(pages) } else { 0 };
        pages.iter().for_each(|&page| self.holders[page as usize][holder as usize] += 1);
    }

    pub fn release(&mut self, pages: &[u32], holder: Holder) {
        pages.iter().for_each(|&page| self.holders[page as usize][holder as usize] -= 1);
        self.in_sequences -= if matches!(holder, Holder::Sequence) { self.idle(pages) } else { 0 };
        self.free.extend(pages.iter().filter(|&&page| self.holders[page as usize] == [0; 2]));
    }
}
