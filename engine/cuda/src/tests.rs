//! Tests that look inside the backend. Those that need a GPU are ignored unless asked for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use pronghorn_gguf::{AnyFormat, Gguf};
use pronghorn_model::{
    Backend, Batch, CacheType, CacheTypes, DraftBlock, Limits, Model, Output, PAGE_TOKENS, Sequence, Vision,
};
use pronghorn_synth::{Recipe, Shape};

use crate::compile::{Compiler, FILES};
use crate::driver::Pageable;
use crate::launch::{Launch, Region, Variant};
use crate::layout::Order;
use crate::program::{Blueprint, ProgramKind};
use crate::{Card, CudaBackend, CudaOptions, ExpertCache, Gpu, TablePlace, plan};

const LIMITS: Limits = Limits { slots: 1, pages: 3, batch_tokens: 256, batch_outputs: 4, context: 192 };

const MATMULS: [&str; 4] = ["matvec", "matmul", "gemm", "portable_gemm"];

fn options() -> CudaOptions {
    CudaOptions { draft_tokens: 3, ..CudaOptions::default() }
}

fn drafting_options() -> CudaOptions {
    let block = DraftBlock::load(&Gguf::open("../cli/tests/fixtures/mtp-qwen4exp.gguf").unwrap(), &fixture()).unwrap();
    CudaOptions { draft_block: block.map(Arc::new), draft_depth: 2, ..options() }
}

pub fn card(capability: usize) -> Card {
    let shared_bytes = if capability == 90 { 227 << 10 } else { Card::PORTABLE_SHARED_BYTES };
    Card {
        name: String::new(),
        capability,
        multiprocessors: 132,
        shared_bytes,
        l2_bytes: 50 << 20,
        bandwidth: 0.0,
        hopper: capability == 90,
        integrated: false,
    }
}

fn fixture() -> Model {
    Model::load(&Gguf::open("../cli/tests/fixtures/qwen4exp.gguf").unwrap()).unwrap()
}

fn small_model(format: AnyFormat) -> Model {
    let (mut shape, file) = (Shape::small_dense(), tempfile::NamedTempFile::new().unwrap());
    shape.set_any_format(format);
    shape.write(file.path(), Recipe::default()).unwrap();
    Model::load(&Gguf::open_any_format(file.path()).unwrap()).unwrap()
}

/// Four layers of a published shape, whose weights are never read.
fn published_model(name: &str) -> Model {
    let (mut shape, file) = (Shape::open(name).unwrap(), tempfile::NamedTempFile::new().unwrap());
    shape.keep_layers(4).unwrap();
    shape.write_header(file.path()).unwrap();
    Model::load(&Gguf::open(file.path()).unwrap()).unwrap()
}

fn compile(card: &Card, variants: &[Variant]) {
    let mut compiler = Compiler::new(card, 13).expect("preflight.sh installs NVRTC");
    compiler.cache = Some("../../target/kernels".into());
    let cubins = compiler.cubins(&variants.iter().collect::<Vec<_>>()).unwrap_or_else(|error| panic!("{error}"));
    assert!(cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF")));
}

/// The first variant of each kind of launch.
fn one_of_each(blueprint: &Blueprint) -> Vec<Variant> {
    let mut seen = HashSet::new();
    let launches = blueprint.programs.iter().flat_map(|program| &program.launches);
    let variants = launches
        .filter(|launch| seen.insert((launch.label, launch.variant.kernel, launch.variant.constant("ONE_TOKEN"))))
        .map(|launch| launch.variant.clone());
    variants.chain(blueprint.variants().into_iter().filter(|variant| variant.kernel == "pack")).collect()
}

/// The decode step for so many sequences.
fn decode_blueprint(model: &Model, card: &Card, sequences: usize, options: &CudaOptions) -> Blueprint {
    let limits =
        Limits { slots: sequences, pages: sequences, batch_tokens: sequences, batch_outputs: sequences, context: 64 };
    let mut blueprint = Blueprint::new(model, &limits, card, options).unwrap();
    blueprint.programs.retain(|program| program.kind == ProgramKind::Decode && program.rows == sequences);
    blueprint
}

/// The launches of kernels/grouped_matmul.cu in such a step. The fixtures' formats have none.
fn grouped_variants(name: &str, card: &Card, sequences: usize, options: &CudaOptions) -> Vec<Variant> {
    let variants = decode_blueprint(&published_model(name), card, sequences, options).variants();
    variants.into_iter().filter(|variant| variant.kernel == "grouped_matmul").collect()
}

#[test]
fn several_sequences_take_the_grouped_matmul_and_few_also_route_in_it() {
    let model = published_model("qwen3.6-35b-a3b");
    let kernels = |sequences| {
        let blueprint = decode_blueprint(&model, &card(90), sequences, &options());
        let has = |kernel| blueprint.programs[0].launches.iter().any(|launch| launch.variant.kernel == kernel);
        (has("grouped_matmul"), has("route"))
    };
    let expected = [(false, false), (true, false), (true, false), (true, true), (true, true), (false, true)];
    assert_eq!([1, 2, 16, 32, 128, 256].map(kernels), expected);
}

/// The launches of the step for so many prompt tokens.
fn prompt_launches(model: &Model, tokens: usize, options: &CudaOptions) -> Vec<Launch> {
    let limits = Limits { batch_tokens: tokens, ..LIMITS };
    let programs = Blueprint::new(model, &limits, &card(90), options).unwrap().programs;
    programs.into_iter().find(|program| program.kind == ProgramKind::Mixed && program.rows == tokens).unwrap().launches
}

#[test]
fn the_last_layer_routes_only_tokens_with_outputs_unless_a_draft_block_reads_them_all() {
    let model = fixture();
    let only_wanted = |tokens, options: &CudaOptions| -> Vec<usize> {
        let launches = prompt_launches(&model, tokens, options);
        launches.iter().filter_map(|launch| launch.variant.constant("ONLY_WANTED")).collect()
    };
    let mut expected = vec![0; model.layers.len()];
    assert_eq!(only_wanted(256, &drafting_options()), expected);
    assert_eq!(only_wanted(32, &options()), expected);
    expected[model.layers.len() - 1] = 1;
    assert_eq!(only_wanted(256, &options()), expected);
}

#[test]
fn projections_are_f16_in_large_steps_and_in_every_deterministic_prompt() {
    let are_halves = |(tokens, deterministic)| {
        let launches = prompt_launches(&fixture(), tokens, &CudaOptions { deterministic, ..options() });
        let rope = launches.iter().find(|launch| launch.variant.kernel == "rope_cache").unwrap();
        rope.variant.source().contains("#define HALF_PROJECTIONS 1")
    };
    assert_eq!([(256, false), (512, false), (64, true)].map(are_halves), [false, true, true]);
}

/// With both of its formats for gate and up, it has every wide table.
#[test]
fn flash_nexts_grouped_matmuls_compile() {
    for deterministic in [false, true] {
        let options = CudaOptions { deterministic, ..options() };
        let variants = grouped_variants("qwen3.8-flash-next", &card(90), 128, &options);
        for format in ["IQ1_S", "IQ2_XXS", "IQ4_NL"] {
            assert!(variants.iter().any(|variant| variant.source().contains(format)), "{format}");
        }
        compile(&card(90), &variants);
    }
}

#[test]
fn every_kernel_compiles_for_every_supported_architecture() {
    let options = CudaOptions { expert_cache: Some(ExpertCache::new(2)), ..drafting_options() };
    let vision = Vision::load(&Gguf::open("../cli/tests/fixtures/vision.mmproj.gguf").unwrap()).unwrap();
    for card in [80, 90, 120].map(card) {
        let options = CudaOptions {
            takes_images: card.capability != 120,
            deterministic: card.capability == 80,
            ..options.clone()
        };
        let mut variants = one_of_each(&Blueprint::new(&fixture(), &LIMITS, &card, &options).unwrap());
        let of_encoder = one_of_each(&Blueprint::of_encoder(&vision, 64, &card).unwrap());
        variants.extend(of_encoder.into_iter().filter(|variant| !MATMULS.contains(&variant.kernel)));
        variants.extend(grouped_variants("qwen3.6-35b-a3b", &card, 4, &self::options()));
        for kernel in FILES.iter().filter_map(|file| file.0.strip_suffix(".cu")) {
            let launched = variants.iter().any(|variant| variant.kernel == kernel);
            let left_out: &[&str] =
                if card.hopper { &["portable_gemm"] } else { &["gemm", "grouped_matmul", "prompt_attention"] };
            assert_eq!(launched, !left_out.contains(&kernel), "{kernel}");
        }
        compile(&card, &variants);
    }
}

#[test]
fn every_format_compiles() {
    let variants = AnyFormat::ALL.iter().flat_map(|&format| {
        let blueprint = Blueprint::new(&small_model(format), &LIMITS, &card(90), &options()).unwrap();
        let matmul = blueprint.programs[0].launches.iter().find(|launch| launch.variant.kernel == "matvec").unwrap();
        [matmul.variant.clone(), crate::upload::pack(format, [0; 3], Order::Natural, 0, 0).variant]
    });
    compile(&card(90), &variants.collect::<Vec<_>>());
}

#[test]
fn a_quantised_cache_compiles_and_is_planned_at_its_size() {
    let (model, card) = (fixture(), card(90));
    let quantised = CudaOptions { cache_types: CacheTypes::new(CacheType::Q8_0, CacheType::Q4_0), ..options() };
    // With this many pages, no layer's cache is padded.
    let limits = Limits { pages: 16, ..LIMITS };
    let [plain, quantised] =
        [options(), quantised].map(|options| Blueprint::new(&model, &limits, &card, &options).unwrap());
    // A head of 64 takes 64 + 32 bytes and a vector of scales, in place of 256.
    let heads = limits.pages * PAGE_TOKENS * model.attention_layers().map(|layer| layer.kv_heads).sum::<usize>();
    // Every four tokens have an index key of 32, which takes 34 bytes in place of 64.
    let index_keys = limits.pages * PAGE_TOKENS / 4 * model.attention_layers().count();
    let saved = heads * (256 - 112) + index_keys * (64 - 34);
    assert_eq!(plain.layout.sizes[&Region::Cache] - quantised.layout.sizes[&Region::Cache], saved);
    let mut variants = one_of_each(&quantised);
    variants.retain(|variant| matches!(variant.kernel, "attention" | "rope_cache" | "select_blocks"));
    compile(&card, &variants);
}

#[test]
fn every_launch_fits_the_smallest_card() {
    let limits = Limits { slots: 256, batch_tokens: 2048, batch_outputs: 256, ..LIMITS };
    for model in AnyFormat::ALL.iter().map(|&format| small_model(format)).chain([fixture()]) {
        let blueprints = [false, true].map(|deterministic| {
            Blueprint::new(&model, &limits, &card(86), &CudaOptions { deterministic, ..options() }).unwrap()
        });
        for launch in blueprints.iter().flat_map(|blueprint| &blueprint.programs).flat_map(|program| &program.launches)
        {
            assert!(
                launch.geometry.shared_bytes <= Card::PORTABLE_SHARED_BYTES && launch.geometry.threads <= 1024,
                "{launch:?}"
            );
        }
    }
}

/// The launches of a program that add up floats, and what sets the order of each one's sums.
fn sum_orders(program: &crate::program::Program) -> Vec<(&'static str, Vec<Option<usize>>)> {
    let orders = program.launches.iter().flat_map(|launch| {
        let values = |names: &[&str]| names.iter().map(|name| launch.variant.constant(name)).collect();
        let constants: &[&str] = match launch.variant.kernel {
            "matmul" | "gemm" | "portable_gemm" => &["MAIN_K_WARPS", "PARTS"],
            "matvec" if launch.variant.constant("IN_FIXED_ORDER") == Some(1) => {
                return vec![("matmul", values(&["ORDER_K_WARPS", "PARTS"]))];
            }
            // It stands for two matmuls, which add in the order of their columns.
            "grouped_matmul" if launch.variant.source().contains("#define IN_FIXED_ORDER 1") => {
                return vec![("matmul", vec![Some(1), launch.variant.constant("PARTS")]); 2];
            }
            "grouped_matmul" => &["THREADS", "TEAMS"],
            "matvec" => &["K_WARPS", "PARTS"],
            "attention" | "prompt_attention" => &["THREADS", "WARP_KEYS"],
            "merge_splits" => &["PAIRS"],
            "rope_cache" => &["WARP_HEADS"],
            _ => return vec![],
        };
        vec![(launch.variant.kernel, values(constants))]
    });
    orders.collect()
}

/// The tiny models' matrices are too narrow to be split, so their logits cannot show this.
#[test]
fn deterministic_programs_of_one_role_sum_in_one_order_whatever_their_size() {
    let small = Limits { slots: 1, pages: 8, batch_tokens: 16, batch_outputs: 16, context: 512 };
    let large = Limits { slots: 256, pages: 4096, batch_tokens: 2048, batch_outputs: 320, context: 1 << 18 };
    let models = ["qwen3-30b-a3b", "qwen3.6-35b-a3b", "qwen3.8-flash-next"].map(published_model);
    for (model, card) in models.iter().flat_map(|model| [(model, card(90)), (model, card(86))]) {
        let distinct_orders = |deterministic| {
            let mut by_role: HashMap<_, HashSet<_>> = HashMap::new();
            for (limits, draft_tokens) in [(small, 0), (large, 3)] {
                let options = CudaOptions { deterministic, draft_tokens, ..options() };
                for program in Blueprint::new(model, &limits, &card, &options).unwrap().programs {
                    let role = (program.kind == ProgramKind::Mixed, program.kind == ProgramKind::Head);
                    by_role.entry(role).or_default().insert(sum_orders(&program));
                }
            }
            by_role.values().map(HashSet::len).sum::<usize>()
        };
        assert!(distinct_orders(true) == 3 && distinct_orders(false) > 3, "{}", model.architecture);
    }
}

#[test]
fn the_ngram_table_is_planned_at_its_size_in_the_file_and_only_where_it_lives() {
    let model = fixture();
    let [device, host] =
        [TablePlace::Device, TablePlace::Host].map(|place| plan(&card(90), &model, &LIMITS, place).unwrap());
    assert_eq!(device.ngram_table, model.ngram().unwrap().table.total_bytes().next_multiple_of(256));
    assert_eq!(host.total(), device.total() - device.ngram_table);
}

#[test]
#[ignore = "needs a GPU"]
fn the_ngram_table_lives_where_asked_as_the_file_has_it() {
    let model = Arc::new(fixture());
    let stored = model.ngram().unwrap().table.bytes(0);
    for place in [TablePlace::Device, TablePlace::Host] {
        let backend = CudaBackend::new(Gpu::open().unwrap(), model.clone(), LIMITS, place).unwrap();
        let pinned = backend.memory.on_host.get(&Region::NgramTable).map(|pinned| {
            let mut held = vec![0; stored.len()];
            pinned.copy_out(0, &mut held);
            held
        });
        assert_eq!(pinned.is_some(), place == TablePlace::Host);
        let held = pinned
            .unwrap_or_else(|| backend.gpu.read(backend.memory.address(Region::NgramTable), stored.len()).unwrap());
        assert!(held == stored);
    }
}

/// A masked key is still multiplied, and NaN survives a weight of zero, so this tells a gather from a mask.
#[test]
#[ignore = "needs a GPU"]
fn sparse_attention_never_reads_an_unchosen_key() {
    const OLD: usize = 150;
    let model = Arc::new(fixture());
    let attention = model.attention_layers().last().unwrap();
    let (budget, row_bytes) = (attention.indexer.as_ref().unwrap().budget, 2 * attention.head_size);
    let tokens: Vec<u32> = (0..192).map(|index| index * 37 % 290).collect();
    let mut backend = CudaBackend::new(Gpu::open().unwrap(), model.clone(), LIMITS, TablePlace::Device).unwrap();
    let feed = |backend: &mut CudaBackend, position: usize, count: usize| {
        let sequence = Sequence { tokens: &tokens[position..][..count], position, slot: 0, pages: &[0, 1, 2] };
        backend.step(&Batch { sequences: vec![sequence], outputs: vec![Output::greedy(0, count - 1)] }).unwrap();
        backend.logits(0).unwrap()
    };
    // One token, as in decoding, and a piece of a prompt.
    for count in [1, 3] {
        feed(&mut backend, 0, OLD);
        let before = backend.snapshot(0).unwrap();
        let clean = feed(&mut backend, OLD, count);
        // The last layer's lists are still in the scratch memory. With these pages, a cache row is a position.
        let chosen: Vec<u32> =
            backend.gpu.read(backend.memory.address(crate::scratch::SELECTED.region()), count * (budget + 1)).unwrap();
        let cache = backend.blueprint.layout.caches.values().last().unwrap().clone();
        let mut rerun_with_poison = |positions: &[usize]| {
            for (position, head) in
                positions.iter().flat_map(|position| (0..2 * attention.kv_heads).map(move |head| (position, head)))
            {
                let page = cache.start + position / PAGE_TOKENS * (cache.len() / LIMITS.pages);
                let row = page + (head * PAGE_TOKENS + position % PAGE_TOKENS) * row_bytes;
                backend.gpu.write(backend.memory.address(Region::Cache) + row as u64, &vec![0xff; row_bytes]).unwrap();
            }
            backend.restore(0, &before).unwrap();
            feed(&mut backend, OLD, count)
        };
        let unchosen: Vec<usize> = (0..OLD).filter(|&position| !chosen.contains(&(position as u32 / 4 * 4))).collect();
        assert!(unchosen.len() > 50 && rerun_with_poison(&unchosen) == clean);
        assert!(rerun_with_poison(&[chosen[(count - 1) * (budget + 1)] as usize]).iter().all(|logit| logit.is_nan()));
    }
}
