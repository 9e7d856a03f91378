//! Runs one request on the scheduler, and streams its answer to the screen.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use pronghorn_chat::{Next, Parts, Place, TextStream, Tokenizer};
use pronghorn_model::Images;
use pronghorn_runtime::{DraftCounts, Event, Finish, Request, Sampler, Scheduler};

use super::screen::{self, Screen};

pub struct Speaker<'a> {
    pub scheduler: Scheduler<'a>,
    pub tokenizer: &'a Tokenizer,
    pub sampler: Sampler,
    pub max_tokens: usize,
    /// The most tokens of a prompt and its answer together.
    pub context: usize,
    /// Set by Ctrl-C, in an interactive chat.
    pub stop: Option<Arc<AtomicBool>>,
}

impl Speaker<'_> {
    /// `place` says whether the prompt leaves the model thinking. Returns as much as was written before any stop.
    pub fn answer(&mut self, prompt: Vec<u32>, images: Images, checkpoints: Vec<usize>, place: Place) -> Result<Parts> {
        let prompt_tokens = prompt.len();
        let mut request = Request::new(prompt, self.max_tokens, self.sampler.clone());
        request.endings = self.tokenizer.endings().to_vec();
        request.images = images;
        request.checkpoints = checkpoints;
        let id = self.scheduler.submit(request)?;

        let mut stream = TextStream::default();
        let mut screen = Screen::new(place);
        let mut speed = Speed {
            start: Instant::now(),
            first_token: None,
            read: prompt_tokens,
            generated: 0,
            drafts: DraftCounts::default(),
        };
        let mut finish = None;
        while !self.scheduler.is_idle() {
            if self.stop.as_ref().is_some_and(|stop| stop.load(Ordering::Relaxed)) {
                self.scheduler.cancel(id)?;
                break;
            }
            let report = self.scheduler.step()?;
            report.drafts.iter().for_each(|&(_, counts)| speed.drafts += counts);
            for (_, event) in report.events {
                match event {
                    Event::Started { cached } => speed.read -= cached,
                    Event::Token(draw) => {
                        speed.first_token.get_or_insert_with(Instant::now);
                        speed.generated += 1;
                        screen.write(&stream.push(self.tokenizer.piece(draw.token)), Next::More)?;
                    }
                    Event::Finished(reason) => finish = Some(reason),
                    Event::PromptToken(_) => {}
                }
            }
        }
        screen.write(&stream.finish(), if finish == Some(Finish::Ending) { Next::End } else { Next::Cut })?;
        let answer = screen.finish()?;

        match finish {
            None => screen::note("Stopped.")?,
            Some(Finish::Length) if speed.generated < self.max_tokens => {
                screen::note(&format!("The context of {} tokens is full, so the answer ends here.", self.context))?
            }
            Some(_) => {}
        }
        match speed.describe() {
            Some(line) if self.stop.is_some() => screen::note(&line)?,
            Some(line) => tracing::info!("{line}"),
            None => {}
        }
        Ok(answer)
    }
}

struct Speed {
    start: Instant,
    first_token: Option<Instant>,
    /// The prompt's tokens that were not cached.
    read: usize,
    generated: usize,
    drafts: DraftCounts,
}

impl Speed {
    /// The first token comes with the prompt, so the rate of writing is over the others.
    fn describe(&self) -> Option<String> {
        let Self { read, generated, .. } = *self;
        let first_token = self.first_token?;
        let reading = read as f64 / (first_token - self.start).as_secs_f64();
        let writing = (generated - 1) as f64 / first_token.elapsed().as_secs_f64();
        let mut line =
            format!("read {read} tokens at {reading:.1} a second, wrote {generated} at {writing:.1} a second");
        if self.drafts.drafted > 0 {
            line += &format!(", accepted {} of {} drafted", self.drafts.accepted, self.drafts.drafted);
        }
        Some(line)
    }
}
