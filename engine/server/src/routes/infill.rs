//! llama-server's `/infill`, which editors use to complete code. It answers as `/completion` does.

use std::sync::Arc;

use pronghorn_chat::Infill;
use serde_json::Value;

use super::native::Native;
use crate::Service;
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::{Piece, Plan, Usage};
use crate::reply::Dialect;

pub struct Infilling(Native);

impl Dialect for Infilling {
    const SAYS_DONE: bool = Native::SAYS_DONE;

    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)> {
        let mut infill = Infill::default();
        infill.prefix =
            fields.required::<String>("input_prefix")? + &fields.get::<String>("prompt")?.unwrap_or_default();
        infill.suffix = fields.required("input_suffix")?;
        infill.suffix_first = service.offer.infills_suffix_first;
        for file in fields.objects("input_extra")? {
            infill.files.push((file.get("filename")?.unwrap_or("other".into()), file.required("text")?));
        }

        // An editor cannot shorten its request, so the prompt is cut to leave room for the answer.
        let context = service.limits.context;
        let answer = Plan::max_tokens(service, fields)?.min(context / 4);
        let (prompt, left_out) = infill.prompt(&service.offer.tokenizer, context - answer)?;
        if left_out > 0 {
            fields.log.note(&format!("left out of the prompt: {left_out} tokens that do not fit"));
        }
        Native::new(service, fields, vec![(prompt, Vec::new())]).map(|(native, plan)| (Self(native), plan))
    }

    fn whole(&mut self, answers: Vec<Piece>, usage: &Usage) -> Value {
        self.0.whole(answers, usage)
    }

    fn events(&mut self, piece: Piece, usage: Option<&Usage>) -> Vec<Value> {
        self.0.events(piece, usage)
    }
}
