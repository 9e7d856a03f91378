//! Follows the code in a model's Markdown, where a call is an example and not meant.

const SHORTEST_FENCE: usize = 3;

/// A run of backticks or of tildes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Run {
    mark: char,
    length: usize,
}

#[derive(Clone, Default)]
pub struct Markdown {
    /// What opened the fenced block that earlier lines left open.
    fence: Option<Run>,
    /// The run that this line starts with, while the line may still turn out to be a fence.
    leading: Option<Run>,
    /// Whether this line has more than blanks and its leading run.
    has_text: bool,
    /// The backticks that opened a span of code on this line.
    span: Option<usize>,
    /// The run that the text ends in, which may grow.
    run: Option<Run>,
}

impl Markdown {
    pub fn push(&mut self, text: &str) {
        for letter in text.chars() {
            match &mut self.run {
                Some(run) if run.mark == letter => run.length += 1,
                _ => {
                    self.end_run();
                    match letter {
                        '`' | '~' => self.run = Some(Run { mark: letter, length: 1 }),
                        '\n' => *self = Self { fence: self.fence_after_line(), ..Self::default() },
                        _ => self.has_text |= !letter.is_whitespace(),
                    }
                }
            }
        }
    }

    /// Whether a tag would be code if it came after the text so far and then `more`.
    pub fn is_code_after(&self, more: &str) -> bool {
        let mut ahead = self.clone();
        ahead.push(more);
        ahead.end_run();
        ahead.fence_after_line().is_some() || ahead.fence.is_none() && ahead.span.is_some()
    }

    fn end_run(&mut self) {
        let Some(run) = self.run.take() else { return };
        if !self.has_text && self.leading.is_none() {
            self.leading = Some(run);
        } else {
            // A second run makes "```x```" a span.
            self.has_text = true;
            self.leading.take_if(|leading| leading.mark == run.mark);
        }
        if run.mark == '`' && self.span.is_none_or(|opening| opening == run.length) {
            self.span = self.span.xor(Some(run.length));
        }
    }

    fn fence_after_line(&self) -> Option<Run> {
        match (self.fence, self.leading) {
            (None, leading) => leading.filter(|run| run.length >= SHORTEST_FENCE),
            (Some(open), Some(run)) if run.mark == open.mark && run.length >= open.length && !self.has_text => None,
            (open, _) => open,
        }
    }
}
