//! Reranking, in Jina's form (`documents`) and in that of Text Embeddings Inference (`texts`).

use axum::response::Response;
use pronghorn_chat::RerankTemplate;
use pronghorn_runtime::Pooling;
use serde_json::{Value, json};

use crate::Service;
use crate::admission::Posted;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::generation::{MAX_ANSWERS, Piece, Plan, Usage};
use crate::reply::embed;

/// A model that classifies a query and a document by the hidden state of their prompt's last token.
pub struct Reranker {
    template: RerankTemplate,
    /// `[label][width]`. The first label means that the document is relevant.
    classifier: Vec<f32>,
}

impl Reranker {
    pub fn new(template: RerankTemplate, classifier: Vec<f32>) -> Self {
        Self { template, classifier }
    }

    /// The probability of the first label. A label that is alone has no rival, so its logit is the score.
    fn score(&self, state: &[f32]) -> f64 {
        let logit = |row: &[f32]| row.iter().zip(state).map(|(&weight, &value)| f64::from(weight * value)).sum();
        let logits: Vec<f64> = self.classifier.chunks(state.len()).map(logit).collect();
        match logits[..] {
            [only] => only,
            _ => logits.iter().map(|logit| (logit - logits[0]).exp()).sum::<f64>().recip(),
        }
    }
}

struct Form {
    is_jina: bool,
    top_n: usize,
    /// Empty unless the reply repeats them.
    documents: Vec<String>,
}

pub async fn rerank(posted: Posted) -> Result<Response> {
    embed(posted, read, write).await
}

fn reranker(service: &Service) -> Result<&Reranker> {
    service.offer.reranker.as_ref().ok_or_else(|| ApiError::unsupported("start the server with --reranking"))
}

fn text<'a>(fields: &Fields, name: &str, item: Option<&'a Value>) -> Result<&'a str> {
    let item = item.ok_or_else(|| fields.wrong(name, "this field is required"))?;
    require(item["image"].is_null(), format!("{name}: images are not supported"))?;
    item.get("text").unwrap_or(item).as_str().ok_or_else(|| fields.wrong(name, "expected text, or an object with text"))
}

fn read(service: &Service, fields: &Fields) -> Result<(Form, Plan)> {
    let template = &reranker(service)?.template;
    let query = text(fields, "query", fields.raw("query"))?;
    let is_jina = fields.raw("texts").is_none();
    let name = if is_jina { "documents" } else { "texts" };
    let items = fields.raw(name).and_then(Value::as_array).filter(|items| (1..=MAX_ANSWERS).contains(&items.len()));
    let items = items.ok_or_else(|| fields.wrong(name, format!("expected a list of 1 to {MAX_ANSWERS}")))?;
    let documents = items.iter().map(|item| text(fields, name, Some(item))).collect::<Result<Vec<_>>>()?;
    let top_n = fields.get("top_n")?.unwrap_or(usize::MAX);
    let repeats = fields.flag(if is_jina { "return_documents" } else { "return_text" })?;

    let prompts = documents.iter().map(|document| Ok(template.prompt(&service.offer.tokenizer, query, document)));
    let mut plan = Plan::of_embeddings(service, fields, prompts, Pooling::Last)?;
    let documents: Vec<String> = documents.into_iter().filter(|_| repeats).map(String::from).collect();
    plan.kept_bytes += documents.iter().map(String::len).sum::<usize>();
    Ok((Form { is_jina, top_n, documents }, plan))
}

fn write(service: &Service, form: Form, answers: Vec<Piece>, usage: &Usage) -> serde_json::Result<Vec<u8>> {
    let reranker = service.offer.reranker.as_ref();
    let mut ranked: Vec<_> =
        answers.iter().filter_map(|answer| Some(reranker?.score(&answer.embedding))).zip(0..).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let result = |(score, index): (f64, usize)| {
        let mut result = json!({"index": index, if form.is_jina { "relevance_score" } else { "score" }: score});
        match form.documents.get(index) {
            Some(text) if form.is_jina => result["document"] = json!({"text": text}),
            Some(text) => result["text"] = text.as_str().into(),
            None => {}
        }
        result
    };
    let results: Value = ranked.into_iter().take(form.top_n).map(result).collect();
    if !form.is_jina {
        return serde_json::to_vec(&results);
    }
    let usage = json!({"prompt_tokens": usage.prompt, "total_tokens": usage.prompt});
    serde_json::to_vec(&json!({"object": "list", "model": service.offer.name, "usage": usage, "results": results}))
}
