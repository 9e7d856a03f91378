//! The interactive chat: a line editor with history, and the commands.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use signal_hook::consts::SIGINT;

use super::attachment::Attachment;
use super::command::{Command, HELP};
use super::saved;
use super::screen::note;
use super::session::{Question, Session};

const PROMPT: &str = "> ";
const HISTORY_ENTRIES: usize = 1000;

pub fn chat(mut session: Session) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGINT, stop.clone())?;
    session.speaker.stop = Some(stop.clone());
    let mut editor = Editor::new()?;
    note("Type a message, or /help. Ctrl-D leaves.")?;

    while let Some(line) = editor.read()? {
        stop.store(false, Ordering::Relaxed);
        // A mistake of the user's is reported and the chat goes on. A failure of the device or the screen ends it.
        match Command::parse(&line).and_then(|command| obey(command, &mut session)) {
            Ok(Action::Answer(question)) => session.answer(*question)?,
            Ok(Action::Tell(text)) => note(&text)?,
            Ok(Action::Leave) => break,
            Err(error) => note(&format!("error: {error:#}"))?,
        }
    }
    Ok(())
}

enum Action {
    Answer(Box<Question>),
    Tell(String),
    Leave,
}

fn obey(command: Command, session: &mut Session) -> Result<Action> {
    let reply = match command {
        Command::Say(text) => return Ok(Action::Answer(session.prepare(text)?.into())),
        Command::Exit => return Ok(Action::Leave),
        Command::Help => HELP.into(),
        Command::Clear => {
            session.replace_messages(Vec::new());
            "The conversation is cleared.".into()
        }
        Command::ShowSystem => session.system.clone().unwrap_or("There is no system prompt.".into()),
        Command::SetSystem(text) => {
            session.system = text.map(String::from);
            format!("The system prompt is {}.", if text.is_some() { "set" } else { "removed" })
        }
        Command::Think(on) => {
            ensure!(session.can_switch_thinking(), "this model's chat template cannot turn thinking on or off");
            session.thinking = Some(on);
            format!("Thinking is {}.", if on { "on" } else { "off" })
        }
        Command::Image(path) => {
            let tokens = session.attach(Attachment::read(&path)?)?;
            format!("{} goes with the next message, as {tokens} tokens.", path.display())
        }
        Command::Save(path) => {
            saved::save(&path, session.system.as_deref(), session.messages())?;
            format!("Saved {} messages to {}.", session.messages().len(), path.display())
        }
        Command::Load(path) => {
            let (system, messages) = saved::load(&path)?;
            if messages.iter().any(|entry| !entry.images.is_empty()) {
                session.image_cache().with_context(|| format!("{} has images", path.display()))?;
            }
            session.system = system;
            session.replace_messages(messages);
            format!("Loaded {} messages from {}.", session.messages().len(), path.display())
        }
    };
    Ok(Action::Tell(reply))
}

struct Editor {
    lines: DefaultEditor,
    /// None once it has proved unusable.
    history_file: Option<PathBuf>,
}

impl Editor {
    fn new() -> Result<Self> {
        // The editor draws on the terminal itself, so that a redirected stdout gets only the answers.
        let config = Config::builder().behavior(Behavior::PreferTerm).max_history_size(HISTORY_ENTRIES)?;
        let mut lines = DefaultEditor::with_config(config.history_ignore_space(true).build())?;
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history_file = open_history(&mut lines).inspect_err(warn_of_history).ok();
        Ok(Self { lines, history_file })
    }

    /// The next line that is not blank, or None at Ctrl-D. Ctrl-C discards what has been typed.
    fn read(&mut self) -> Result<Option<String>> {
        loop {
            match self.lines.readline(PROMPT) {
                Ok(line) if line.trim().is_empty() => {}
                Ok(line) => {
                    self.remember(&line)?;
                    return Ok(Some(line));
                }
                Err(ReadlineError::Interrupted) => note("Ctrl-D or /exit leaves.")?,
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    note("error: the terminal sent text that is not UTF-8")?
                }
                Err(error) => return Err(error).context("cannot read the terminal"),
            }
        }
    }

    fn remember(&mut self, line: &str) -> Result<()> {
        self.lines.add_history_entry(line)?;
        let Some(path) = &self.history_file else { return Ok(()) };
        if let Err(error) = self.lines.append_history(path).with_context(|| path.display().to_string()) {
            warn_of_history(&error);
            self.history_file = None;
        }
        Ok(())
    }
}

/// Loads what earlier chats typed, and returns the file that it is in.
fn open_history(lines: &mut DefaultEditor) -> Result<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let state = state.or_else(|| Some(env::home_dir()?.join(".local/state"))).context("there is no home folder")?;
    let folder = state.join("pronghorn");
    fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
    let path = folder.join("history");
    if path.exists() {
        lines.load_history(&path).with_context(|| path.display().to_string())?;
    }
    Ok(path)
}

fn warn_of_history(error: &anyhow::Error) {
    tracing::warn!("history will not be kept after this chat: {error:#}");
}
