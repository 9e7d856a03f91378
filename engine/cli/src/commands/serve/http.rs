//! Where the server listens, and whom it lets in.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use pronghorn_server::HttpSettings;

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
pub struct HttpFlags {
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
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',', default_value = "*", env = "LLAMA_ARG_CORS_ORIGINS")]
    cors_origins: Vec<String>,
    /// Serve /metrics
    #[arg(long, value_parser = BoolishValueParser::new(), env = "LLAMA_ARG_ENDPOINT_METRICS")]
    metrics: bool,
    /// Do not serve the chat page
    #[arg(long, alias = "no-ui", value_parser = BoolishValueParser::new(), env = "LLAMA_ARG_NO_WEBUI")]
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

impl HttpFlags {
    pub fn settings(self) -> Result<HttpSettings> {
        let mut settings = HttpSettings::default();
        settings.api_keys =
            self.api_key.iter().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty()).collect();
        if let Some(path) = self.api_key_file {
            let text = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            let keys: Vec<_> =
                lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect();
            ensure!(!keys.is_empty(), "{} holds no key", path.display());
            settings.api_keys.extend(keys);
        }
        let loopback =
            self.host == "localhost" || self.host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback());
        if !loopback && settings.api_keys.is_empty() {
            tracing::warn!("anyone who can reach {} can use the model; set --api-key", self.host);
        }
        (settings.host, settings.port, settings.metrics) = (self.host, self.port, self.metrics);
        settings.cors_origins = self.cors_origins.iter().map(|origin| origin.trim().to_owned()).collect();
        settings.web_page = !self.no_webui;
        settings.timeout = Duration::from_secs(self.timeout.into());
        settings.ping_interval =
            u64::try_from(self.sse_ping_interval).ok().filter(|&seconds| seconds > 0).map(Duration::from_secs);
        Ok(settings)
    }
}
