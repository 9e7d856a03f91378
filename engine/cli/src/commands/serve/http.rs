//! Where the server listens, and whom it lets in.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pronghorn_server::HttpSettings;

use crate::llama::parse_switch;

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
pub struct HttpFlags {
    /// Addresses to listen on, separated by commas; one that ends in .sock is a Unix socket
    #[arg(long, default_value = "127.0.0.1", env = "LLAMA_ARG_HOST")]
    host: String,
    /// 0 takes any free one
    #[arg(long, default_value = "9931", env = "LLAMA_ARG_PORT")]
    port: u16,
    /// Keys that requests must have one of, separated by commas
    #[arg(long, value_name = "KEY", value_delimiter = ',', env = "LLAMA_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// A file of keys, one to a line
    #[arg(long, value_name = "FILE", env = "LLAMA_ARG_API_KEY_FILE")]
    api_key_file: Option<PathBuf>,
    /// Origins that browsers may call from, separated by commas; `localhost` is any port of this machine
    /// [localhost; with a key, *]
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',', env = "LLAMA_ARG_CORS_ORIGINS")]
    cors_origins: Option<Vec<String>>,
    /// Methods that browsers may use [GET, POST]
    #[arg(long, value_name = "METHODS", value_parser = header_value)]
    cors_methods: Option<String>,
    /// Headers that browsers may send [those that they ask to]
    #[arg(long, value_name = "HEADERS", value_parser = header_value)]
    cors_headers: Option<String>,
    /// Let browsers send credentials
    #[arg(long, overrides_with = "no_cors_credentials")]
    cors_credentials: bool,
    #[arg(long, hide = true)]
    no_cors_credentials: bool,
    /// Public names by which a proxy may reach a server on loopback, separated by commas, or *
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allowed_hosts: Vec<String>,
    /// A path that comes before every route
    #[arg(long, value_name = "PREFIX", default_value = "", hide_default_value = true)]
    api_prefix: String,
    /// A private key in PEM, to serve HTTPS
    #[arg(long, value_name = "FILE", requires = "ssl_cert_file")]
    ssl_key_file: Option<PathBuf>,
    /// Its certificates in PEM
    #[arg(long, value_name = "FILE", requires = "ssl_key_file")]
    ssl_cert_file: Option<PathBuf>,
    /// Let other processes listen on the same port
    #[arg(long)]
    reuse_port: bool,
    /// Do not serve GET /slots
    #[arg(long)]
    no_slots: bool,
    /// Serve /metrics
    #[arg(long, value_parser = parse_switch, env = "LLAMA_ARG_ENDPOINT_METRICS")]
    metrics: bool,
    /// Do not serve the chat page
    #[arg(long, alias = "no-ui", value_parser = parse_switch, env = "LLAMA_ARG_NO_WEBUI")]
    no_webui: bool,
    /// Seconds before a client that has stopped sending or reading is dropped
    #[arg(long, alias = "to", value_name = "N", default_value = "3600", value_parser = clap::value_parser!(u32).range(1..), env = "LLAMA_ARG_TIMEOUT")]
    timeout: u32,
    /// Seconds between pings in a silent stream; -1 sends none
    #[arg(
        long,
        value_name = "N",
        default_value = "30",
        allow_negative_numbers = true,
        env = "LLAMA_ARG_SSE_PING_INTERVAL"
    )]
    sse_ping_interval: i32,
}

fn header_value(text: &str) -> Result<String> {
    ensure!(text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()), "a header cannot hold this");
    Ok(text.into())
}

/// A key that no client could send would lock out its owner. The message must not show it.
fn checked_key(key: &str) -> Result<String> {
    ensure!(
        key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()),
        "a key has a character that is not ASCII text"
    );
    Ok(key.into())
}

/// A comment starts at a `#` that begins its line or follows a blank.
fn keys_in(path: &Path) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(path)?;
    let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(|line| {
        let starts_comment = |&at: &usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
        line[..line.match_indices('#').map(|(at, _)| at).find(starts_comment).unwrap_or(line.len())].trim()
    });
    let keys = lines.filter(|key| !key.is_empty()).map(checked_key).collect::<Result<Vec<_>>>()?;
    ensure!(!keys.is_empty(), "it holds no key");
    Ok(keys)
}

fn trimmed(entries: &[String]) -> Vec<String> {
    entries.iter().map(|entry| entry.trim().to_owned()).filter(|entry| !entry.is_empty()).collect()
}

impl HttpFlags {
    fn keys(&self) -> Result<Vec<String>> {
        let given = trimmed(&self.api_key);
        ensure!(
            self.api_key.is_empty() || !given.is_empty(),
            "--api-key or LLAMA_API_KEY is set but holds no key; unset it to serve without one"
        );
        let mut keys = given.iter().map(|key| checked_key(key)).collect::<Result<Vec<_>>>().context("--api-key")?;
        if let Some(path) = &self.api_key_file {
            keys.extend(keys_in(path).with_context(|| path.display().to_string())?);
        }
        Ok(keys)
    }

    pub fn settings(self) -> Result<HttpSettings> {
        let mut settings = HttpSettings::default();
        settings.api_keys = self.keys()?;
        for host in self.host.split(',').map(str::trim) {
            let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
            let is_local =
                host == "localhost" || host.ends_with(".sock") || address.is_ok_and(|address| address.is_loopback());
            if !is_local && settings.api_keys.is_empty() {
                tracing::warn!("anyone who can reach {host} can use the model; set --api-key");
            }
        }
        (settings.host, settings.port, settings.metrics) = (self.host, self.port, self.metrics);
        match self.cors_origins {
            Some(origins) => settings.cors_origins = trimmed(&origins),
            // A page that has no key can do nothing.
            None if !settings.api_keys.is_empty() => settings.cors_origins = vec!["*".into()],
            None => {}
        }
        (settings.cors_methods, settings.cors_headers) = (self.cors_methods, self.cors_headers);
        settings.cors_credentials = self.cors_credentials;
        settings.allowed_hosts = trimmed(&self.allowed_hosts);

        let segments: Vec<_> = self.api_prefix.split('/').filter(|segment| !segment.is_empty()).collect();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._~".contains(letter);
        ensure!(segments.concat().chars().all(is_plain), "--api-prefix may have only letters, digits and -._~/");
        settings.prefix = segments.iter().map(|segment| format!("/{segment}")).collect();
        settings.tls = self.ssl_cert_file.zip(self.ssl_key_file);
        (settings.shares_port, settings.slots) = (self.reuse_port, !self.no_slots);
        settings.web_page = !self.no_webui;
        settings.timeout = Duration::from_secs(self.timeout.into());
        settings.ping_interval =
            u64::try_from(self.sse_ping_interval).ok().filter(|&seconds| seconds > 0).map(Duration::from_secs);
        Ok(settings)
    }
}
