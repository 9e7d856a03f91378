//! The hub's HTTP interface. A download gets its real name only once it is whole and verified.

use std::fs;
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};

use super::{cannot_write, create_folder, variable};
use crate::terminal::printable;

/// The waits before a request's second try and its third.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const MAX_PAGES: usize = 1000;
const MAX_PAGE_BYTES: u64 = 1 << 26;

pub struct Listing {
    pub commit: String,
    pub files: Vec<File>,
}

#[derive(Default, Deserialize)]
pub struct File {
    pub path: String,
    oid: String,
    pub size: u64,
    /// Present for large files, whose id is then their SHA-256.
    lfs: Option<Object>,
}

#[derive(Deserialize)]
struct Object {
    #[serde(alias = "sha")]
    oid: String,
}

impl File {
    pub fn named(path: &str) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    fn blob(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }
}

pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
    /// How long the hub may stay silent.
    patience: Duration,
}

impl Client {
    pub fn new(repository: &str, token: Option<String>) -> Self {
        #[allow(deprecated)] // The other provider adds post-quantum key exchange, and minutes to the build.
        rustls::crypto::ring::default_provider().install_default().ok();
        let patience = Duration::from_secs(
            variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok()).unwrap_or(30).into(),
        );
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(patience));
        Self {
            agent: config.build().into(),
            endpoint: variable("MODEL_ENDPOINT")
                .or(variable("HF_ENDPOINT"))
                .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into()),
            repository: repository.into(),
            token,
            patience,
        }
    }

    /// Asks for the bytes that start at `from`, and again if the hub fails in a way that passes.
    fn get(&self, path: &str, from: u64) -> Result<Response<Patient>> {
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
            if let Some(token) = &self.token {
                request = request.header("Authorization", format!("Bearer {}", token.trim()));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            match request.call() {
                Ok(response) => return Ok(response.map(|body| Patient::new(body.into_reader(), self.patience))),
                Err(ureq::Error::StatusCode(code @ (401 | 403 | 404))) => {
                    bail!("the hub answered {code}: check the name, and set HF_TOKEN if the model is private or gated")
                }
                Err(error) => {
                    let Some(pause) = pauses.next().filter(|_| may_pass(&error)) else { return Err(error.into()) };
                    tracing::warn!("asking the hub again, after {error}");
                    std::thread::sleep(pause);
                }
            }
        }
    }

    /// One page, and the path of the next.
    fn json<T: DeserializeOwned>(&self, path: &str) -> Result<(T, Option<String>)> {
        let response = self.get(path, 0)?;
        let next = response.headers().get_all("link").iter().find_map(|links| next_page(links.to_str().ok()?));
        let body = io::BufReader::new(response.into_body().take(MAX_PAGE_BYTES));
        Ok((serde_json::from_reader(body).context("the hub's answer is not understood")?, next))
    }

    pub fn list(&self) -> Result<Listing> {
        let commit = self.json::<Object>(&format!("api/models/{}", self.repository))?.0.oid;
        let mut files: Vec<File> = Vec::new();
        let mut next = Some(format!("api/models/{}/tree/main?recursive=true", self.repository));
        for _ in 0..MAX_PAGES {
            let Some(path) = next.take() else { break };
            let (page, after): (Vec<File>, _) = self.json(&path)?;
            files.extend(page);
            next = after;
        }
        ensure!(next.is_none(), "the hub's list of files has over {MAX_PAGES} pages");
        // These become paths in the cache, so they must not lead out of it.
        let hexadecimal = |id: &str| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let inside = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        let safe = hexadecimal(&commit) && files.iter().all(|file| hexadecimal(file.blob()) && inside(&file.path));
        ensure!(safe, "the hub's list of files has a malformed name");
        Ok(Listing { commit, files })
    }

    /// The file from its start, unverified. The transfer ends when the reader is dropped.
    pub fn read(&self, commit: &str, file: &File) -> Result<impl Read + use<>> {
        Ok(self.get(&self.address(commit, file), 0)?.into_body())
    }

    fn address(&self, commit: &str, file: &File) -> String {
        format!("{}/resolve/{commit}/{}", self.repository, file.path.replace(' ', "%20"))
    }

    /// Puts the file in `folder/blobs`, and links it from the commit's snapshot.
    pub fn download(&self, commit: &str, file: &File, folder: &Path) -> Result<()> {
        let (blob, link) =
            (folder.join("blobs").join(file.blob()), folder.join("snapshots").join(commit).join(&file.path));
        [&blob, &link].into_iter().filter_map(|path| path.parent()).try_for_each(create_folder)?;
        let partial_path = blob.with_extension("partial");
        let partial = fs::File::options().create(true).read(true).append(true).open(&partial_path);
        let mut partial = partial.with_context(|| cannot_write(&partial_path))?;
        partial.lock()?;
        if blob.exists() {
            fs::remove_file(&partial_path).ok();
        } else {
            self.complete(commit, file, &mut partial)?;
            fs::rename(&partial_path, &blob)?;
        }
        let up = "../".repeat(1 + file.path.split('/').count());
        match std::os::unix::fs::symlink(format!("{up}blobs/{}", file.blob()), &link) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error).context(cannot_write(&link)),
            _ => Ok(()),
        }
    }

    fn complete(&self, commit: &str, file: &File, partial: &mut fs::File) -> Result<()> {
        let held = Some(partial.metadata()?.len()).filter(|&length| length < file.size).unwrap_or(0);
        let response = self.get(&self.address(commit, file), held)?;
        let (resumed, body) = (response.status() == 206, response.into_body());
        partial.set_len(if resumed { held } else { 0 })?;
        partial.rewind()?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
        let bar = ProgressBar::new(file.size).with_style(style).with_message(printable(&file.path));
        tracing::info!("downloading {}", printable(&file.path));

        let (mut digest, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
        let old = partial.try_clone()?;
        for (mut source, is_new) in [(Box::new(old) as Box<dyn Read>, false), (Box::new(body), true)] {
            while let length @ 1.. = source.read(&mut buffer).context("the transfer broke off; run again to resume")? {
                digest.update(&buffer[..length]);
                partial.write_all(&buffer[..if is_new { length } else { 0 }])?;
                bar.inc(length as u64);
                ensure!(bar.position() <= file.size, "the hub sent more than the file's {} bytes", file.size);
            }
        }
        bar.finish_and_clear();
        ensure!(
            bar.position() == file.size,
            "only {} of {} bytes came; run again to resume",
            bar.position(),
            file.size
        );
        let hash: String = digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        if file.lfs.as_ref().is_some_and(|large| large.oid != hash) {
            partial.set_len(0)?;
            bail!("its SHA-256 is not the one that the hub lists; run again to fetch it anew");
        }
        Ok(partial.sync_all()?)
    }
}

/// With no network at all, the cache is used at once.
fn may_pass(error: &ureq::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::StatusCode(code) => matches!(code, 408 | 429 | 500..),
        ureq::Error::Io(cause) => matches!(cause.kind(), ConnectionAborted | ConnectionReset | UnexpectedEof),
        _ => false,
    }
}

/// Only the path is taken from a `Link` header, so that the token goes to no other host and a mirror stays in use.
fn next_page(links: &str) -> Option<String> {
    let next =
        links.split('<').filter_map(|link| link.split_once('>')).find(|(_, about)| about.contains(r#"rel="next""#))?;
    Some(next.0[next.0.find("api/models/")?..].to_owned())
}

/// Fails when its source goes silent. The HTTP client can only limit a whole transfer, which may rightly take hours.
struct Patient {
    pieces: mpsc::Receiver<io::Result<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    patience: Duration,
}

impl Patient {
    fn new(mut source: impl Read + Send + 'static, patience: Duration) -> Self {
        let (sender, pieces) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 18];
            loop {
                let piece = source.read(&mut buffer).map(|length| buffer[..length].to_vec());
                let more = piece.as_ref().is_ok_and(|bytes| !bytes.is_empty());
                if sender.send(piece).is_err() || !more {
                    break;
                }
            }
        });
        Self { pieces, current: io::Cursor::default(), patience }
    }
}

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = io::Cursor::new(match self.pieces.recv_timeout(self.patience) {
                Ok(piece) => piece?,
                Err(mpsc::RecvTimeoutError::Disconnected) => Vec::new(),
                Err(mpsc::RecvTimeoutError::Timeout) => return Err(io::ErrorKind::TimedOut.into()),
            });
        }
        self.current.read(buffer)
    }
}
