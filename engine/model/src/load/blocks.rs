//! The tensor names and keys of each kind of block.

use super::{Architecture, LoadError, Result, Source, rope};
use crate::{
    Attention, DeltaNet, Entry, Experts, GatedEntry, Indexer, Mlp, Ngram, OutputGate, PAGE_TOKENS, SharedExpert,
};

pub fn gated_entry(source: &Source, prefix: &str, writes_back: bool) -> Result<Entry> {
    let (all, rank) = (source.streams * source.width, source.size("hyper_connection.low_rank")?);
    let (down, inject) = if writes_back {
        let parts = [("_down", rank), ("_inject", source.streams)];
        let [down, inject] = source.parts((prefix, "_down_inject"), all, parts, 1)?;
        (down, Some(inject))
    } else {
        (source.matrix(&format!("{prefix}_down"), all, rank)?, None)
    };
    let norm = source.vector(&format!("{prefix}_norm.weight"), &[all])?;
    Ok(Entry::Gated(GatedEntry { norm, down, up: source.matrix(&format!("{prefix}_up"), rank, all)?, inject }))
}

pub fn head_size(source: &Source) -> Result<usize> {
    let size = source.size_or("attention.key_length", source.width / source.size("attention.head_count")?)?;
    if source.size_or("attention.value_length", size)? != size {
        return Err(LoadError::Unsupported("a value head of another size than the key head".into()));
    }
    Ok(size)
}

pub fn attention(source: &Source, architecture: &Architecture, layer: usize) -> Result<Attention> {
    let block = &format!("blk.{layer}");
    let (heads, head_size) = (source.size("attention.head_count")?, head_size(source)?);
    let kv_heads = source.size_or("attention.head_count_kv", heads)?;
    source.require(heads.is_multiple_of(kv_heads), "the query heads do not divide among the key heads")?;
    let gated = architecture.hybrid.is_some();
    let (query_rows, kv_rows) = (heads * head_size * (1 + usize::from(gated)), kv_heads * head_size);
    let parts = [(".attn_q", query_rows), (".attn_k", kv_rows), (".attn_v", kv_rows)];
    let [query, key, value] = source.parts((block, ".attn_qkv"), source.width, parts, 1)?;
    let norm = |name: &str| rope::norm_before_rotation(source, &format!("{block}.{name}.weight"), head_size);
    let block_tokens = match source.optional::<Vec<usize>>("attention.compress_ratios")? {
        Some(ratios) => source.item("attention.compress_ratios", &ratios, layer)?,
        None => 0,
    };
    if block_tokens == 0 && architecture.feed_norm.is_none() {
        // A ratio of 0 makes the layer dense, but the converter writes its indexer all the same.
        for part in ["q_proj", "k_proj", "q_norm", "k_norm"] {
            source.tensor(&format!("{block}.indexer.{part}.weight")).ok();
        }
    }
    let (query, norms) = match architecture.name {
        "llama" => (rope::query_before_rotation(source, query)?, None),
        _ => (query, Some([norm("attn_q_norm")?, norm("attn_k_norm")?])),
    };
    Ok(Attention {
        heads,
        kv_heads,
        head_size,
        gated,
        query,
        key,
        value,
        output: source.matrix(&format!("{block}.attn_output"), heads * head_size, source.width)?,
        norms,
        indexer: (block_tokens > 0).then(|| indexer(source, block, block_tokens)).transpose()?,
    })
}

fn indexer(source: &Source, block: &str, block_tokens: usize) -> Result<Indexer> {
    if !PAGE_TOKENS.is_multiple_of(block_tokens) {
        return Err(LoadError::Unsupported(format!("sparse attention over blocks of {block_tokens} tokens")));
    }
    let (heads, head_size) =
        (source.size("attention.indexer.head_count")?, source.size("attention.indexer.key_length")?);
    let budget = source.size("attention.indexer.top_k")? / block_tokens;
    source.require(budget > 0, "attention.indexer.top_k is less than one block")?;
    let norm = |name: &str| rope::norm_before_rotation(source, &format!("{block}.indexer.{name}.weight"), head_size);
    Ok(Indexer {
        heads,
        head_size,
        block_tokens,
        budget,
        query: source.matrix(&format!("{block}.indexer.q_proj"), source.width, heads * head_size)?,
        key: source.matrix(&format!("{block}.indexer.k_proj"), source.width, head_size)?,
        query_norm: norm("q_norm")?,
        key_norm: norm("k_norm")?,
    })
}

pub fn delta_net(source: &Source, block: &str, output_gate: OutputGate) -> Result<DeltaNet> {
    let (key_heads, value_heads) = (source.size("ssm.group_count")?, source.size("ssm.time_step_rank")?);
    let (head_size, taps) = (source.size("ssm.state_size")?, source.size("ssm.conv_kernel")?);
    source
        .require(value_heads.is_multiple_of(key_heads), "DeltaNet's value heads do not divide among its key heads")?;
    let (values, channels) = (value_heads * head_size, (2 * key_heads + value_heads) * head_size);
    // Qwen3-Next keeps each key head's rows together in `ssm_ba`, and its first files do so in `ssm_in` too.
    let sharers = value_heads / key_heads;
    let [inputs, rates] = ["ssm_in", "ssm_ba"].map(|name| format!("{block}.{name}"));
    let [qkv, gate] = if source.has(&inputs) {
        let runs = [head_size, head_size, sharers * head_size, sharers * head_size];
        source.interleaved(&inputs, key_heads, &runs, [0..3, 3..4])?
    } else {
        source.parts((block, ".attn_qkv_gate"), source.width, [(".attn_qkv", channels), (".attn_gate", values)], 1)?
    };
    let [beta, alpha] = if source.has(&rates) {
        source.interleaved(&rates, key_heads, &[sharers, sharers], [0..1, 1..2])?
    } else {
        let parts = [(".ssm_beta", value_heads), (".ssm_alpha", value_heads)];
        source.parts((block, ".ssm_beta_alpha"), source.width, parts, 1)?
    };
    Ok(DeltaNet {
        key_heads,
        value_heads,
        head_size,
        qkv,
        gate,
        beta,
        alpha,
        output: source.matrix(&format!("{block}.ssm_out"), values, source.width)?,
        taps,
        convolution: source.vector(&format!("{block}.ssm_conv1d.weight"), &[taps, channels])?,
        decay: source.vector(&format!("{block}.ssm_a"), &[value_heads])?,
        step_bias: source.vector(&format!("{block}.ssm_dt.bias"), &[value_heads])?,
        norm: source.vector(&format!("{block}.ssm_norm.weight"), &[head_size])?,
        output_gate,
    })
}

pub fn mlp(source: &Source, block: &str, suffix: &str, hidden: usize) -> Result<Mlp> {
    Ok(Mlp {
        gate: source.matrix(&format!("{block}.ffn_gate{suffix}"), source.width, hidden)?,
        up: source.matrix(&format!("{block}.ffn_up{suffix}"), source.width, hidden)?,
        down: source.matrix(&format!("{block}.ffn_down{suffix}"), hidden, source.width)?,
    })
}

pub fn experts(source: &Source, block: &str, shared: bool) -> Result<Experts> {
    let (count, used) = (source.size("expert_count")?, source.size("expert_used_count")?);
    source.require(used <= count, "more experts are used than there are")?;
    let hidden = source.size("expert_feed_forward_length")?;
    let parts = [(".ffn_gate_exps", hidden), (".ffn_up_exps", hidden)];
    let [gate, up] = source.parts((block, ".ffn_gate_up_exps"), source.width, parts, count)?;
    let down = source.matrices(&format!("{block}.ffn_down_exps"), hidden, source.width, count)?;
    let shared = shared.then(|| -> Result<_> {
        let gate = source.matrix(&format!("{block}.ffn_gate_inp_shexp"), source.width, 1)?;
        Ok(SharedExpert { gate, mlp: mlp(source, block, "_shexp", source.size("expert_shared_feed_forward_length")?)? })
    });
    Ok(Experts {
        router: source.matrix(&format!("{block}.ffn_gate_inp"), source.width, count)?,
        used,
        routed: Mlp { gate, up, down },
        shared: shared.transpose()?,
    })
}

pub fn ngram(source: &Source, block: &str) -> Result<Ngram> {
    let (size, taps) = (source.size("ple.ngram_size")?, source.size("ple.conv_kernel")?);
    let heads = (size - 1) * source.size("ple.heads_per_ngram")?;
    let multipliers: Vec<u64> = source.required("ple.layer_multipliers")?;
    let (firsts, counts): (Vec<u64>, Vec<u64>) =
        (source.required("ple.head_offsets")?, source.required("ple.head_vocab_sizes")?);
    let agree = size > 1 && multipliers.len() == size && firsts.len() == heads && counts.len() == heads;
    source.require(agree, "the n-gram embedding's multipliers and head ranges do not match its sizes")?;

    let row_width = source.size("embedding_length_per_layer_input")?;
    let rows = source.tensor("per_layer_token_embd.weight")?.dims().get(1).copied().unwrap_or(1);
    let head_ranges: Vec<_> = firsts.into_iter().zip(counts).collect();
    let inside = head_ranges.iter().all(|&(first, count)| count > 0 && first.saturating_add(count) <= rows as u64);
    source.require(inside, "a head's range is empty or lies outside the n-gram table")?;
    let scale = "per_layer_token_embd.scale";

    let all = source.streams * source.width;
    let norm = |name: &str| source.vector(&format!("{block}.ple_norm_{name}.weight"), &[all]);
    Ok(Ngram {
        table: source.matrix("per_layer_token_embd", row_width, rows)?,
        table_scale: if source.has_tensor(scale) { source.vector(scale, &[1])?[0] } else { 1.0 },
        multipliers,
        head_ranges,
        end_of_text: source.required("ple.eos_token_id")?,
        key: source.matrix(&format!("{block}.ple_key"), heads * row_width, all)?,
        value: source.matrix(&format!("{block}.ple_value"), heads * row_width, source.width)?,
        key_norm: norm("key")?,
        query_norm: norm("query")?,
        convolution_norm: norm("conv")?,
        taps,
        convolution: source.vector(&format!("{block}.ple_conv1d.weight"), &[taps, all])?,
    })
}
