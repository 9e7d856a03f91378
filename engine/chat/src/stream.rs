//! Turns the bytes of generated tokens into text that is safe to send.

/// Holds back an unfinished character, and anything that may turn out to begin a stop string.
#[derive(Default)]
pub struct TextStream {
    stops: Vec<String>,
    unfinished: Vec<u8>,
    held: String,
    stopped_by: Option<usize>,
}

impl TextStream {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, ..Self::default() }
    }

    /// The stop string that ended the text. Nothing comes after it.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped_by.map(|index| self.stops[index].as_str())
    }

    /// Returns the text that is now certain.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        if self.stopped_by.is_some() {
            return String::new();
        }
        self.unfinished.extend(bytes);
        let last = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let rest = self.unfinished.split_off(self.unfinished.len() - if may_finish { last.len() } else { 0 });
        self.held += &String::from_utf8_lossy(&std::mem::replace(&mut self.unfinished, rest));

        // The stop that is complete first wins, so the result does not depend on where tokens end.
        let found = self
            .stops
            .iter()
            .enumerate()
            .filter_map(|(index, stop)| self.held.find(stop).map(|start| (start + stop.len(), start, index)));
        if let Some((_, start, index)) = found.min() {
            self.stopped_by = Some(index);
            self.unfinished.clear();
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let begins_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(begins_stop).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held) + &String::from_utf8_lossy(&std::mem::take(&mut self.unfinished))
    }
}
