//! The flags that quantise the attention cache.

use clap::Args;
use pronghorn_model::{CacheType, CacheTypes, Model};

/// llama.cpp's types. Those that [`CacheType`] lacks become f16, so that its command lines still start.
const NAMES: [&str; 9] = ["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];

#[derive(Args, Clone)]
pub struct CacheFlags {
    /// How the cache stores keys. q8_0 and q4_0 are lossy, and any other type is kept as f16
    #[arg(long, alias = "ctk", value_name = "TYPE", value_parser = NAMES, default_value = "f16", env = "LLAMA_ARG_CACHE_TYPE_K")]
    cache_type_k: String,
    /// The same for values
    #[arg(long, alias = "ctv", value_name = "TYPE", value_parser = NAMES, default_value = "f16", env = "LLAMA_ARG_CACHE_TYPE_V")]
    cache_type_v: String,
}

impl CacheFlags {
    /// Warns of whatever it does not obey.
    pub fn types(&self, model: &Model) -> CacheTypes {
        let find = |what: &str, name: &str| {
            CacheType::ALL.iter().copied().find(|known| known.name() == name).unwrap_or_else(|| {
                tracing::warn!("the cache keeps {what} as f16, not {name}; it can also use q8_0 and q4_0");
                CacheType::F16
            })
        };
        let types = CacheTypes::new(find("keys", &self.cache_type_k), find("values", &self.cache_type_v));
        if let Err(cause) = types.check(model) {
            tracing::warn!("the cache is kept as f16: {cause}");
            return CacheTypes::default();
        }
        types
    }
}
