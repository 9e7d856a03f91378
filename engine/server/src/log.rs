//! One line for each request, written when its reply has ended. It never has a prompt's text or a key.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};

use crate::error::ApiError;
use crate::generation::Usage;
use crate::images::ImageUsage;

const MAX_NOTES: usize = 32;
const MAX_PATH_CHARACTERS: usize = 100;
const MAX_REMARK_CHARACTERS: usize = 400;

/// The line is written when the last clone is dropped.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    method: Method,
    path: String,
    arrived: Instant,
    status: Option<StatusCode>,
    usage: Option<Usage>,
    images: Option<ImageUsage>,
    is_unfinished: bool,
    cause: Option<String>,
    notes: BTreeSet<String>,
}

/// The start of `text`, with nothing in it that a terminal obeys or that starts another line.
fn printable(text: &str, characters: usize) -> String {
    let mut shown = String::new();
    for letter in text.chars().take(characters) {
        if matches!(letter, '"' | '\'' | '\\') { shown.push(letter) } else { shown.extend(letter.escape_debug()) }
    }
    shown
}

impl RequestLog {
    pub fn new(method: &Method, path: &str) -> Self {
        let line = Line {
            method: method.clone(),
            path: printable(path, MAX_PATH_CHARACTERS),
            arrived: Instant::now(),
            status: None,
            usage: None,
            images: None,
            is_unfinished: false,
            cause: None,
            notes: BTreeSet::new(),
        };
        Self(Arc::new(line.into()))
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_status(&self, status: StatusCode) {
        self.line().status = Some(status);
    }

    pub fn set_usage(&self, usage: Usage, is_unfinished: bool) {
        let mut line = self.line();
        (line.usage, line.is_unfinished) = (Some(usage), is_unfinished);
    }

    /// `time` is None if it was cached.
    pub fn add_image(&self, time: Option<Duration>, is_shrunk: bool) {
        self.line().images.get_or_insert_default().add(time, is_shrunk);
    }

    pub fn set_failure(&self, error: &ApiError) {
        self.line().cause = Some(printable(error.cause(), MAX_REMARK_CHARACTERS));
    }

    /// For something that the request asked for and did not get. The line is then a warning.
    pub fn note(&self, note: &str) {
        let notes = &mut self.line().notes;
        if notes.len() < MAX_NOTES {
            notes.insert(printable(note, MAX_REMARK_CHARACTERS));
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let status = self.status.as_ref().map_or("-", StatusCode::as_str);
        let seconds = self.arrived.elapsed().as_secs_f64();
        let mut text = format!("{} {} {status} in {seconds:.3} s", self.method, self.path);
        if let Some(usage) = &self.usage {
            _ = write!(text, "; {usage}");
        }
        if let Some(images) = &self.images {
            _ = write!(text, "; {images}");
        }
        let hung_up = self.cause.is_none() && (self.status.is_none() || self.is_unfinished);
        let remarks = self.cause.iter().chain(&self.notes).map(String::as_str);
        remarks.chain(hung_up.then_some("the client hung up")).for_each(|remark| _ = write!(text, "; {remark}"));

        // Routers, dashboards and the chat page ask for these every few seconds, while the model loads too.
        let is_poll = ["/health", "/metrics", "/slots"].iter().any(|route| self.path.ends_with(route));
        let is_poll = is_poll || self.path.contains("/ui/");
        if is_poll && self.status.is_some_and(|status| !status.is_client_error()) {
            tracing::debug!("{text}");
        } else if self.cause.is_some() || !self.notes.is_empty() {
            tracing::warn!("{text}");
        } else {
            tracing::info!("{text}");
        }
    }
}
