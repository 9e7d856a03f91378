//! Parts a model's thinking from its answer, as the text streams.

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parted {
    pub reasoning: String,
    pub content: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// The model may yet open its thinking.
    Start,
    Thinking,
    Answer,
}

/// The line breaks that frame the tags belong to neither part.
#[derive(Clone)]
pub struct Thinking {
    place: Place,
    after_tag: bool,
    held: String,
}

impl Thinking {
    /// Some templates open the thinking themselves, at the end of the prompt.
    pub fn after(prompt: &str) -> Self {
        let opened = prompt.trim_end().ends_with(OPEN);
        Self { place: if opened { Place::Thinking } else { Place::Start }, after_tag: opened, held: String::new() }
    }

    /// Leaves all the text in the content.
    pub fn ignored() -> Self {
        Self { place: Place::Answer, after_tag: false, held: String::new() }
    }

    /// If `last`, nothing is held back.
    pub fn push(&mut self, text: &str, last: bool) -> Parted {
        let mut parted = Parted::default();
        self.held += text;
        if self.place == Place::Start {
            match self.held.trim_start().strip_prefix(OPEN) {
                Some(rest) => (self.place, self.after_tag, self.held) = (Place::Thinking, true, rest.into()),
                None if !last && OPEN.starts_with(self.held.trim_start()) => return parted,
                None => self.place = Place::Answer,
            }
        }
        if self.place == Place::Thinking {
            self.drop_framing();
            if let Some((thought, rest)) = self.held.split_once(CLOSE) {
                parted.reasoning = thought.trim_end_matches('\n').into();
                (self.place, self.after_tag, self.held) = (Place::Answer, true, rest.into());
            } else {
                let tag = self.held.rfind('<').filter(|&at| CLOSE.starts_with(&self.held[at..]));
                let certain = self.held[..tag.unwrap_or(self.held.len())].trim_end_matches('\n').len();
                parted.reasoning = self.held.drain(..if last { self.held.len() } else { certain }).collect();
                return parted;
            }
        }
        self.drop_framing();
        parted.content = std::mem::take(&mut self.held);
        parted
    }

    fn drop_framing(&mut self) {
        if self.after_tag {
            self.held = self.held.trim_start_matches('\n').into();
            self.after_tag = self.held.is_empty();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_are_the_same_however_the_text_is_cut() {
        for (prompt, text, reasoning, content) in [
            ("", "<think>\na\n<b\n</think>\n\nc\n</think>", "a\n<b", "c\n</think>"),
            ("<think>\n", "a\n</think>\n\nc", "a", "c"),
            ("<think>\n", "a</thi", "a</thi", ""),
            ("", " <thin air", "", " <thin air"),
        ] {
            for cut in 1..text.len() {
                let mut thinking = Thinking::after(prompt);
                let mut parts: Vec<_> = text
                    .as_bytes()
                    .chunks(cut)
                    .map(|piece| thinking.push(str::from_utf8(piece).unwrap(), false))
                    .collect();
                parts.push(thinking.push("", true));
                let joined: (String, String) = parts.into_iter().map(|part| (part.reasoning, part.content)).collect();
                assert_eq!(joined, (reasoning.into(), content.into()));
            }
        }
    }
}
