//! `/slots`: what is running, and the saving, restoring and erasing of a slot's tokens.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path as FilePath, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::Uri;
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use crate::admission::{MAX_BODY_BYTES, Posted};
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;
use crate::generation::Plan;
use crate::reply::unique_id;
use crate::slots::{Slot, file};
use crate::{Service, Shared};

const MAX_NAME_BYTES: usize = 255;

pub async fn list(shared: State<Arc<Shared>>) -> Result<Json<Value>> {
    if !shared.http.slots {
        return Err(ApiError::unsupported("the server was started with --no-slots"));
    }
    let service = shared.service()?;
    let describe = |(number, slot): (usize, &Slot)| {
        let mut shown = json!({"id": number, "n_ctx": service.limits.context, "is_processing": slot.request.is_some()});
        if let Some(request) = slot.request {
            shown["id_task"] = request.into();
            shown["n_prompt_tokens"] = slot.prompt_tokens.into();
            shown["next_token"] = json!([{"n_decoded": slot.generated}]);
        }
        shown
    };
    Ok(Json(service.slots.lock().iter().enumerate().map(describe).collect()))
}

pub async fn act(Path(number): Path<String>, uri: Uri, posted: Posted) -> Result<Json<Value>> {
    let (started, count) = (Instant::now(), posted.service.limits.slots);
    let folder = posted.service.offer.slot_folder.clone();
    let folder = folder.ok_or_else(|| ApiError::unsupported("start the server with --slot-save-path"))?;
    let number = number.parse().ok().filter(|&number| number < count);
    let number = number.ok_or_else(|| ApiError::invalid(format!("the slots are numbered from 0 to {}", count - 1)))?;
    let action = uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("action="));
    let mut reply = match action {
        Some("save") => posted.read(move |service, fields, _| save(service, number, &folder, &fields)).await?,
        Some("restore") => restore(posted, number, folder).await?,
        Some("erase") => {
            json!({"n_erased": std::mem::take(&mut posted.service.slots.lock()[number].sequence).tokens.len()})
        }
        _ => return Err(ApiError::invalid("action: expected save, restore or erase")),
    };
    reply["id_slot"] = number.into();
    reply["timings"] = json!({format!("{}_ms", action.unwrap_or_default()): 1000.0 * started.elapsed().as_secs_f64()});
    Ok(Json(reply))
}

/// It cannot lead out of the folder.
fn file_name(fields: &Fields) -> Result<String> {
    let name: String = fields.required("filename")?;
    let is_plain = !name.starts_with('.') && !name.contains(['/', '\\']) && !name.contains(char::is_control);
    let rule = format!("filename: expected 1 to {MAX_NAME_BYTES} bytes, with no slash and no dot at the start");
    require(is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()), rule).map(|()| name)
}

fn save(service: &Service, number: usize, folder: &FilePath, fields: &Fields) -> Result<Value> {
    let name = file_name(fields)?;
    let (sequence, has_images) = {
        let slot = &service.slots.lock()[number];
        (slot.sequence.clone(), slot.has_images)
    };
    require(!has_images || sequence.tokens.is_empty(), "that slot has images, and only text can be saved")?;
    let bytes = file::encode(&sequence, &file::fingerprint(&service.offer.tokenizer));
    let partial = folder.join(format!(".{}.partial", unique_id()));
    fs::write(&partial, &bytes).and_then(|()| fs::rename(&partial, folder.join(&name))).map_err(|error| {
        fs::remove_file(&partial).ok();
        match error.kind() {
            io::ErrorKind::IsADirectory => fields.wrong("filename", "a folder has that name"),
            _ => ApiError::internal(format!("the slot cannot be saved in {}: {error}", folder.display())),
        }
    })?;
    Ok(json!({"filename": name, "n_saved": sequence.tokens.len(), "n_written": bytes.len()}))
}

/// A longer file is cut short, and then fails its checksum.
fn read_file(path: &FilePath) -> io::Result<Vec<u8>> {
    // Asked first because opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BODY_BYTES as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// The tokens are computed as a prompt with no answer, which leaves them in the cache.
async fn restore(posted: Posted, number: usize, folder: PathBuf) -> Result<Value> {
    let (service, log) = (posted.service.clone(), posted.log.clone());
    let read = posted.read(move |service, fields, mut reservation| {
        let name = file_name(&fields)?;
        let unusable = |cause: String| fields.wrong("filename", format!("that slot cannot be restored: {cause}"));
        let bytes = read_file(&folder.join(&name)).map_err(|error| unusable(error.to_string()))?;
        let sequence = file::decode(&bytes, &file::fingerprint(&service.offer.tokenizer)).map_err(unusable)?;
        let reply = json!({"filename": name, "n_restored": sequence.tokens.len(), "n_read": bytes.len()});
        if sequence.tokens.is_empty() {
            service.slots.lock()[number].sequence = sequence;
            return Ok((reply, None));
        }
        let mut plan = Plan::of_prompts_alone(service, fields.log, vec![(sequence.tokens, sequence.checkpoints)])?;
        plan.slot = Some(number);
        plan.pattern.reuse = true;
        Ok((reply, Some((plan.admit(service, &mut reservation)?, reservation))))
    });
    let (reply, work) = read.await?;
    if let Some((admitted, _reservation)) = work {
        let piece = admitted.start(service, log.clone()).await?.try_next().await?;
        piece.inspect(|piece| log.set_usage(piece.usage, false));
    }
    Ok(reply)
}
