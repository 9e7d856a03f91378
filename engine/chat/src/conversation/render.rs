//! From a conversation to a prompt. A history that templates are known to reject or spoil is mended on the way.

use serde_json::{Map, Value};

use super::shield::{CONTINUE_HERE, IMAGE, NO_USER, WAS_SYSTEM, hide, hide_all, hide_in_answer, reveal};
use super::{Call, Chat, Conversation, Message, Prompt, Role, generic_tools, images};
use crate::answer::THINK;
use crate::{Error, Place, Tokenizer, Tool};

const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

type Variables = Map<String, Value>;

impl Chat {
    pub fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt, Error> {
        let merged = merge_leading_system(&conversation.messages);
        let mut messages: Vec<_> = merged.into_iter().map(|message| hide_message(tokenizer, message)).collect();
        let mut variables = variables(tokenizer, conversation);

        // An unfinished thought is written after the generation prompt, as every template would close it or drop it.
        let is_open = |last: &Message| last.role == Role::Assistant && last.calls.is_empty() && !conversation.closed;
        let has_only_thought =
            |last: &Message| last.content.is_empty() && last.reasoning.as_ref().is_some_and(|text| !text.is_empty());
        let thought = messages.pop_if(|last| is_open(last) && has_only_thought(last)).and_then(|last| last.reasoning);
        let continued = messages.last_mut().filter(|last| thought.is_none() && is_open(last));
        let continued = continued.map(|last| last.content.push(CONTINUE_HERE)).is_some();
        let prompts_answer = thought.is_some() || !continued && !conversation.omits_generation_prompt;
        variables.insert("add_generation_prompt".into(), prompts_answer.into());
        if thought.is_some() {
            variables.insert("enable_thinking".into(), true.into());
        }

        let tools: Vec<_> = conversation.tools.iter().map(|tool| hide_tool(tokenizer, tool).describe()).collect();
        if self.call_form().is_none() {
            messages = generic_tools::rewrite(messages, &tools);
        } else if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }

        let mut text = self.render_with_user(messages, &mut variables).map_err(|error| match error {
            Error::Template(cause) => Error::Template(reveal(&cause)),
            other => other,
        })?;
        text.truncate(text.rfind(CONTINUE_HERE).unwrap_or(text.len()));
        if text.contains(IMAGE) {
            text = images::spell_marks(&text);
        }
        let mut place = Place::after(&text);
        if let Some(thought) = &thought {
            if place != Place::Thinking {
                text += &format!("{THINK}\n");
            }
            text += thought;
            place = Place::Thinking;
        }

        let tokens = tokenizer.encode_with(&text, true, |plain, out| tokenizer.encode_plain(&reveal(plain), out));
        let tokens = tokenizer.with_prefix(tokens);
        let boundaries = boundaries(tokenizer, &tokens);
        let images = images::find_pads(tokenizer, &tokens, &conversation.messages)?;
        let continues_thinking = thought.is_some();
        let begun = conversation.messages.last().filter(|_| continued);
        let answer_start = begun.map_or(String::new(), |last| last.content.clone());
        Ok(Prompt { text: reveal(&text), tokens, boundaries, images, place, continues_thinking, answer_start })
    }

    /// Some templates refuse a history with no turn of the user's, as an agent's may be once it has been compacted.
    /// They are shown an empty one, which is cut out again where it can be found.
    fn render_with_user(&self, mut messages: Vec<Message>, variables: &mut Variables) -> Result<String, Error> {
        let outcome = self.render_with_late_system(&messages, variables);
        if outcome.is_ok() || messages.iter().any(|message| message.role == Role::User) {
            return outcome;
        }
        let after_system = messages.iter().take_while(|message| message.role == Role::System).count();
        messages.insert(after_system, Message::new(Role::User, NO_USER));
        let mended = self.render_with_late_system(&messages, variables);
        mended.map(|text| text.replace(&format!("<|im_start|>user\n{NO_USER}<|im_end|>\n"), "")).or(outcome)
    }

    /// Many templates refuse or drop a system message that is not first. Moving it to the top would change the start of
    /// the prompt at every turn, so it is rendered in place as the user's, and then given its role back.
    fn render_with_late_system(&self, messages: &[Message], variables: &mut Variables) -> Result<String, Error> {
        let takes_parts = images::takes_parts(&self.source);
        let described = messages.iter().enumerate().map(|(index, message)| match message.role {
            Role::System if index > 0 => {
                Message::new(Role::User, format!("{WAS_SYSTEM}{}", message.content)).describe()
            }
            _ if takes_parts => images::with_parts(message.describe()),
            _ => message.describe(),
        });
        variables.insert("messages".into(), described.collect());
        let text = self.render_with_nearest_effort(variables)?;
        Ok(text.replace(&format!("<|im_start|>user\n{WAS_SYSTEM}"), "<|im_start|>system\n"))
    }

    /// Templates raise on a level of effort that they lack.
    fn render_with_nearest_effort(&self, variables: &mut Variables) -> Result<String, Error> {
        let asked =
            EFFORTS.iter().position(|&effort| variables.get("reasoning_effort").is_some_and(|asked| asked == effort));
        let Some(asked) = asked else { return self.template.render(variables) };
        let mut levels: Vec<usize> = (0..EFFORTS.len()).collect();
        levels.sort_by_key(|&level| (asked.abs_diff(level), std::cmp::Reverse(level)));
        let mut attempts = levels.into_iter().map(|level| {
            variables.insert("reasoning_effort".into(), EFFORTS[level].into());
            let outcome = self.template.render(variables);
            variables.insert("reasoning_effort".into(), EFFORTS[asked].into());
            (outcome.as_ref().err().map(|error| error.to_string().replace(EFFORTS[level], "")), outcome)
        });
        let (refusal, first) = attempts.next().expect("there are levels");
        // A level that fails in another way was taken, and that failure is the one to report.
        first.or_else(|error| attempts.find(|attempt| attempt.0 != refusal).map_or(Err(error), |attempt| attempt.1))
    }
}

fn merge_leading_system(messages: &[Message]) -> Vec<Message> {
    let (leading, rest) = messages.split_at(messages.iter().take_while(|message| message.role == Role::System).count());
    let texts: Vec<_> = leading.iter().map(|message| message.content.as_str()).collect();
    let merged = leading.first().map(|_| Message::new(Role::System, texts.join("\n\n")));
    merged.into_iter().chain(rest.iter().cloned()).collect()
}

fn variables(tokenizer: &Tokenizer, conversation: &Conversation) -> Variables {
    let given = conversation.variables.iter().map(|(name, value)| (name.clone(), hide_all(tokenizer, value)));
    let mut variables: Variables = given.collect();
    // QwQ's template takes an unset switch for off.
    variables.entry("enable_thinking").or_insert(true.into());
    // Llama's templates take today's date from these, as llama.cpp gives it.
    for (name, format) in [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")] {
        variables.entry(name).or_insert_with(|| chrono::Local::now().format(format).to_string().into());
    }
    let spelling = |token: Option<u32>| String::from_utf8_lossy(token.map_or(&[], |token| tokenizer.spelling(token)));
    variables.insert("bos_token".into(), spelling(tokenizer.begin).into());
    variables.insert("eos_token".into(), spelling(tokenizer.end).into());
    variables
}

/// Each image becomes a mark in the content.
fn hide_message(tokenizer: &Tokenizer, message: Message) -> Message {
    let hide_text = if message.role == Role::Assistant { hide_in_answer } else { hide };
    let hide_call = |call: &Call| Call {
        id: hide(tokenizer, &call.id),
        name: hide(tokenizer, &call.name),
        arguments: call
            .arguments
            .iter()
            .map(|(key, value)| (hide(tokenizer, key), hide_all(tokenizer, value)))
            .collect(),
    };
    let texts: Vec<_> = message.texts().map(|text| hide_text(tokenizer, text)).collect();
    Message {
        role: message.role,
        content: texts.join(&IMAGE.to_string()),
        images: Vec::new(),
        reasoning: message.reasoning.map(|text| hide_text(tokenizer, &text)),
        calls: message.calls.iter().map(hide_call).collect(),
        answers: message.answers.map(|id| hide(tokenizer, &id)),
    }
}

fn hide_tool(tokenizer: &Tokenizer, tool: &Tool) -> Tool {
    Tool {
        name: hide(tokenizer, &tool.name),
        description: tool.description.as_ref().map(|text| hide(tokenizer, text)),
        parameters: hide_all(tokenizer, &tool.parameters),
    }
}

/// A message starts at the first control token after the one that ends a turn.
fn boundaries(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<usize> {
    let controls: Vec<_> = tokens.iter().enumerate().filter(|&(_, &token)| tokenizer.is_control(token)).collect();
    controls.windows(2).filter(|pair| tokenizer.endings().contains(pair[0].1)).map(|pair| pair[1].0).collect()
}
