//! The chat page, whose source is in `web/`, and the figures for its view of the engine.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;
use axum::{Json, Router};
use pronghorn_model::MemoryPlan;
use serde_json::{Value, json};

use crate::Shared;
use crate::error::Result;
use crate::metrics::Metrics;

/// Only the page's own files may run or load, and it may call only this server. Images may also be inline, for
/// attachments. No string becomes HTML except through the sanitiser.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types dompurify";

struct Asset {
    route: &'static str,
    media_type: &'static str,
    text: &'static str,
}

macro_rules! assets {
    ($($media_type:literal: [$($name:literal),* $(,)?],)*) => {
        [$($(Asset {
            route: concat!("/ui/", $name),
            media_type: concat!($media_type, "; charset=utf-8"),
            text: include_str!(concat!("../web/", $name)),
        },)*)*]
    };
}

const PAGE: Asset =
    Asset { route: "/", media_type: "text/html; charset=utf-8", text: include_str!("../web/index.html") };

const ASSETS: &[Asset] = &assets! {
    "image/svg+xml": ["icon.svg"],
    "text/plain": ["vendor/licences.txt"],
    "text/css": ["chat.css", "dashboard.css", "frame.css"],
    "text/javascript": [
        "api.js", "attachments.js", "charts.js", "chat.js", "composer.js", "connection.js", "conversation.js",
        "dashboard.js", "dom.js", "generation.js", "kept.js", "ladder.js", "main.js", "markdown.js", "messages.js",
        "pieces.js", "progress.js", "settings.js", "sidebar.js", "store.js", "vendor/marked.js", "vendor/purify.js",
    ],
};

/// Whether `route` is one of the page's files. They say nothing of this server, and must load without a key for the page
/// to ask for one. The empty route is the prefix alone, which redirects to the page.
pub fn is_file(route: &str) -> bool {
    route.is_empty() || ASSETS.iter().chain([&PAGE]).any(|asset| asset.route == route)
}

/// The page's links are relative, so a browser that asks for the prefix alone is sent to it with a slash.
fn redirect_to_page(prefix: &str) -> Router<Arc<Shared>> {
    if prefix.is_empty() {
        return Router::new();
    }
    Router::new().route(prefix, get(Redirect::temporary(&format!("{prefix}{}", PAGE.route))))
}

pub fn files(shared: &Shared) -> Router<Arc<Shared>> {
    if !shared.http.web_page {
        return Router::new();
    }
    ASSETS.iter().chain([&PAGE]).fold(redirect_to_page(&shared.http.prefix), |router, asset| {
        let headers = [
            (header::CONTENT_TYPE, asset.media_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::X_DNS_PREFETCH_CONTROL, "off"),
            (header::REFERRER_POLICY, "same-origin"),
            // Another version of the binary may serve this address next.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(&format!("{}{}", shared.http.prefix, asset.route), get((headers, asset.text)))
    })
}

/// The page's own routes, which need the key as any other does.
pub fn routes(shared: &Shared) -> Router<Arc<Shared>> {
    let route = format!("{}/ui/status", shared.http.prefix);
    if shared.http.web_page { Router::new().route(&route, get(status)) } else { Router::new() }
}

/// The type `Status` in `web/api.js` describes this.
async fn status(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    let service = shared.service()?;
    let admitted = service.limits.slots + service.offer.queue - service.places.available_permits();
    let metrics = *Metrics::lock(&service.metrics);
    let memory = service.offer.memory_plan.map(|MemoryPlan { weights, ngram_table, cache, state, scratch }| {
        json!({"weights": weights, "ngram_table": ngram_table, "cache": cache, "state": state, "scratch": scratch})
    });
    Ok(Json(json!({
        "model": service.offer.name,
        "context": service.limits.context,
        "slots": service.limits.slots,
        "running": metrics.load.running,
        "waiting": admitted.saturating_sub(metrics.load.running),
        "prompt_tokens": metrics.prompt_tokens,
        "cached_tokens": metrics.cached_tokens,
        "predicted_tokens": metrics.predicted_tokens,
        "pages": {"total": service.limits.pages, "active": metrics.load.pages, "cached": metrics.load.cached_pages},
        "placement": service.offer.placement,
        "memory": memory,
        "expert_cache": metrics.load.experts.map(|counts| json!({"hits": counts.hits, "misses": counts.misses})),
    })))
}
