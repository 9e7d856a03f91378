//! `bench`: the workload of llama-batched-bench. Every sequence gets its own random prompt and a fresh random token at
//! every step, since equal tokens would choose equal experts and flatter the engine.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use pronghorn_gguf::Random;
use pronghorn_model::{
    Backend, Batch, Input, KernelTime, Output, PAGE_TOKENS, Piece, Proposal, Sequence, Step, Ticket,
};
use serde::Serialize;

use crate::device::{DeviceFlags, Workload};
use crate::drafts::DraftFlags;
use crate::flags::{ModelFlags, count};
use crate::hub::Wishes;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    device: DeviceFlags,
    /// Prompt lengths
    #[arg(long, value_delimiter = ',', default_value = "1024", value_parser = count(1 << 22))]
    npp: Vec<usize>,
    /// Tokens to decode
    #[arg(long, value_delimiter = ',', default_value = "128", value_parser = count(1 << 22))]
    ntg: Vec<usize>,
    /// Sequences at once
    #[arg(long, value_delimiter = ',', default_value = "1,8,32", value_parser = count(1024))]
    npl: Vec<usize>,
    /// Make the first sequence's prompt longer by this many tokens, which are read before the timing starts
    #[arg(long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u32).range(..=1 << 22))]
    first_longer_by: u32,
    /// At every decode step, also verify this many wrong guesses and draft as many: the cost of a round of speculation
    #[arg(long, value_name = "N", default_value = "0")]
    guesses: usize,
    #[arg(long, value_enum, default_value = "md")]
    output_format: OutputFormat,
    /// Add each kernel's time, bytes and share of the memory's bandwidth
    #[arg(long)]
    profile: bool,
    /// Profile only decoding, and leave the timings undisturbed: repeat each row's last N steps once it has been timed
    #[arg(long, value_name = "N", value_parser = count(1 << 22), conflicts_with = "profile")]
    profile_steps: Option<usize>,
    #[command(flatten)]
    drafts: DraftFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OutputFormat {
    Md,
    Jsonl,
}

#[derive(Serialize)]
struct Row {
    pp: usize,
    tg: usize,
    pl: usize,
    t_pp: f64,
    speed_pp: f64,
    t_tg: f64,
    speed_tg: f64,
    /// What decoding had to move, over the time that it took.
    bytes_per_second: f64,
    /// The time in which the device's memory could move that, where its bandwidth is known.
    least_t_tg: Option<f64>,
    planned_bytes: usize,
    peak_host_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<Stage>,
}

#[derive(Serialize)]
struct Stage {
    phase: &'static str,
    name: String,
    calls: usize,
    seconds: f64,
    bytes: f64,
    /// The time in which the device's memory could move those, where its bandwidth is known.
    least_seconds: Option<f64>,
    /// The time of all that was profiled with it.
    #[serde(skip)]
    phase_seconds: f64,
}

struct Driver {
    backend: Box<dyn Backend>,
    random: Random,
    vocabulary: usize,
    /// For each slot.
    pages: Vec<Vec<u32>>,
    /// The tokens that slot 0 holds before each cell's own.
    head_start: usize,
}

/// A phase of a row.
type Work<'a> = dyn Fn(&mut Driver) -> Result<()> + 'a;

impl Bench {
    pub fn run(mut self) -> Result<()> {
        let is_long_enough = |&tg: &usize| self.profile_steps.is_none_or(|steps| steps <= tg);
        ensure!(self.ntg.iter().all(is_long_enough), "--profile-steps cannot be more than -ntg");
        let loaded = self.model.load()?;
        let model = loaded.model.clone();
        let most = |list: &[usize]| list.iter().copied().max().unwrap_or(1);
        let (slots, context) =
            (most(&self.npl), (most(&self.npp) + most(&self.ntg) + 2 * self.guesses).next_multiple_of(PAGE_TOKENS));
        let head_start = self.first_longer_by as usize;
        let extra = head_start.next_multiple_of(PAGE_TOKENS);
        let mut workload = Workload::new(Some(slots * context + extra), Some(slots), Some(context + extra));
        self.drafts.plan(&loaded, self.model.hf_repo.as_deref(), Wishes::default())?.make_room(&mut workload);
        workload.is_benchmark = true;
        self.device.sizing_flags = Some("-npp, -ntg or -npl");
        let placement = self.device.place(&model, workload)?;
        let (planned_bytes, bandwidth) = (placement.plan.total(), placement.bandwidth());
        let cache_types = placement.cache_types();
        let each = (context / PAGE_TOKENS) as u32;
        let mut pages: Vec<Vec<u32>> =
            (0..slots as u32).map(|slot| (slot * each..(slot + 1) * each).collect()).collect();
        pages[0].extend((slots as u32 * each..).take(extra / PAGE_TOKENS));
        let mut driver = Driver {
            backend: placement.start()?,
            random: Random::new(0),
            vocabulary: model.vocabulary,
            pages,
            head_start: 0,
        };
        driver.feed(1, 0, 16)?;

        let mut out = io::stdout();
        if self.output_format == OutputFormat::Md {
            writeln!(out, "|     PP |    TG |    B |  S_PP t/s |  S_TG t/s | TG GB/s | plan GiB | host GiB |")?;
            writeln!(out, "|-------:|------:|-----:|----------:|----------:|--------:|---------:|---------:|")?;
        }
        let cells = self.npp.iter().flat_map(|&pp| self.ntg.iter().map(move |&tg| (pp, tg)));
        for (pp, tg, pl) in cells.flat_map(|(pp, tg)| self.npl.iter().map(move |&pl| (pp, tg, pl))) {
            driver.give_head_start(head_start)?;
            let mut profile = Vec::new();
            let mut timed = |driver: &mut Driver, phase, is_profiled, work: &Work| -> Result<f64> {
                if is_profiled {
                    driver.backend.start_profile();
                }
                let start = Instant::now();
                work(driver)?;
                // The last step's draft block may still be running.
                driver.backend.take_drafts()?;
                let phase_seconds = start.elapsed().as_secs_f64();
                for KernelTime { name, calls, seconds, bytes } in driver.backend.finish_profile() {
                    let least_seconds = bandwidth.map(|bandwidth| bytes / bandwidth);
                    profile.push(Stage { phase, name, calls, seconds, bytes, least_seconds, phase_seconds });
                }
                Ok(phase_seconds)
            };
            let decode_from = |driver: &mut Driver, first: usize| driver.decode(pl, first..pp + tg, self.guesses);
            let t_pp = timed(&mut driver, "prefill", self.profile, &|driver| driver.feed(pl, 0, pp))?;
            // A shared machine's bandwidth changes from moment to moment, so it is measured on both sides of decoding.
            let bandwidth_now = |driver: &Driver| bandwidth.or_else(|| driver.backend.measure_bandwidth());
            let bandwidth_before = bandwidth_now(&driver);
            let t_tg = timed(&mut driver, "decode", self.profile, &|driver| decode_from(driver, pp))?;
            let row_bandwidth =
                bandwidth_before.zip(bandwidth_now(&driver)).map(|(before, after)| before.midpoint(after));
            if let Some(steps) = self.profile_steps {
                // New positions would need more pages, and so another memory plan than the one that is to be timed.
                // Repeating old ones spoils the sequences, which are not used again, but the work is the same.
                timed(&mut driver, "decode", true, &|driver| decode_from(driver, pp + tg - steps))?;
            }
            let moved = model.decode_bytes_with_cache(pl, pp + tg / 2 + head_start / pl, cache_types) * tg as f64;
            let row = Row {
                pp,
                tg,
                pl,
                t_pp,
                speed_pp: (pl * pp) as f64 / t_pp,
                t_tg,
                speed_tg: (pl * tg) as f64 / t_tg,
                bytes_per_second: moved / t_tg,
                least_t_tg: row_bandwidth.map(|bandwidth| moved / bandwidth),
                planned_bytes,
                peak_host_bytes: peak_host_bytes(),
                profile,
            };
            match self.output_format {
                OutputFormat::Jsonl => writeln!(out, "{}", serde_json::to_string(&row)?)?,
                OutputFormat::Md => row.print(&mut out, bandwidth)?,
            }
        }
        Ok(())
    }
}

fn peak_host_bytes() -> Option<usize> {
    let kibibytes = procfs::process::Process::myself().ok()?.status().ok()?.vmhwm?;
    Some((kibibytes as usize) << 10)
}

impl Driver {
    fn give_head_start(&mut self, tokens: usize) -> Result<()> {
        self.head_start = 0;
        self.feed(1, 0, tokens)?;
        self.head_start = tokens;
        Ok(())
    }

    fn start_of(&self, slot: usize) -> usize {
        if slot == 0 { self.head_start } else { 0 }
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random.below(self.vocabulary) as u32).collect()
    }

    /// Moves each of the first `sequences` slots through the positions, by one token a step. As in the scheduler, a step
    /// with no guesses is submitted before the last one is collected, if the backend allows.
    fn decode(&mut self, sequences: usize, positions: Range<usize>, guesses: usize) -> Result<()> {
        let runs_ahead = guesses == 0 && self.backend.abilities().overlap;
        let mut running = None;
        for position in positions {
            let ticket = self.submit_decode_step(sequences, position, guesses)?;
            let to_collect = if runs_ahead { running.replace(ticket) } else { Some(ticket) };
            if let Some(ticket) = to_collect {
                self.backend.collect(ticket)?;
            }
            (0..sequences).try_for_each(|slot| self.backend.take_back(slot, guesses))?;
        }
        if let Some(ticket) = running {
            self.backend.collect(ticket)?;
        }
        Ok(())
    }

    fn submit_decode_step(&mut self, sequences: usize, position: usize, guesses: usize) -> Result<Ticket> {
        let tokens = self.random_tokens(sequences * (1 + guesses));
        let mut step = Step::default();
        step.draft_depth = guesses.min(self.backend.abilities().draft_depth);
        for (slot, tokens) in tokens.chunks(1 + guesses).enumerate() {
            if step.draft_depth > 0 {
                let mut proposal = Proposal::new(step.outputs.len(), vec![0; 2 * guesses]);
                proposal.accepted = Some(0);
                step.proposals.push(proposal);
            }
            let piece = Piece::new(Input::Tokens(tokens), self.start_of(slot) + position, slot, &self.pages[slot]);
            step.pieces.push(piece.with_provisional(guesses));
            step.outputs.extend((0..=guesses).map(|offset| Output::greedy(slot, offset)));
        }
        Ok(self.backend.submit(&step)?)
    }

    /// Gives each of the first `sequences` slots `length` random tokens, and draws a token after them.
    fn feed(&mut self, sequences: usize, position: usize, length: usize) -> Result<()> {
        let tokens = self.random_tokens(sequences * length);
        // No stream is waiting, so the steps are as large as they can be, as in the server.
        let batch_tokens = self.backend.limits().batch_tokens;
        let mut next = 0;
        while next < tokens.len() {
            let (end, mut batch) = (tokens.len().min(next + batch_tokens), Batch::default());
            while next < end {
                let (slot, done) = (next / length, next % length);
                let tokens = &tokens[next..end.min((slot + 1) * length)];
                next += tokens.len();
                if next % length == 0 {
                    batch.outputs.push(Output::greedy(batch.sequences.len(), tokens.len() - 1));
                }
                let position = self.start_of(slot) + position + done;
                batch.sequences.push(Sequence { tokens, position, slot, pages: &self.pages[slot] });
            }
            self.backend.step(&batch)?;
        }
        Ok(())
    }
}

impl Row {
    fn print(&self, out: &mut impl Write, bandwidth: Option<f64>) -> io::Result<()> {
        let Self { pp, tg, pl, speed_pp, speed_tg, .. } = self;
        let [plan, host] = [Some(self.planned_bytes), self.peak_host_bytes]
            .map(|bytes| bytes.unwrap_or(0) as f64 / f64::from(1 << 30));
        let rate = self.bytes_per_second / 1e9;
        writeln!(
            out,
            "| {pp:6} | {tg:5} | {pl:4} | {speed_pp:9.1} | {speed_tg:9.1} | {rate:7.1} | {plan:8.2} | {host:8.2} |"
        )?;
        for Stage { phase, name, calls, seconds, bytes, phase_seconds, .. } in &self.profile {
            let share = 100.0 * seconds / phase_seconds;
            let (time, size) = (1e6 * seconds / *calls as f64, bytes / 1e6 / *calls as f64);
            let limit = bandwidth
                .map(|limit| format!(" {:5.1}% of the limit", 100.0 * bytes / seconds / limit))
                .unwrap_or_default();
            writeln!(out, "    {phase:7} {name:24} {calls:6} x {time:8.1} us {share:5.1}% {size:8.2} MB{limit}")?;
        }
        Ok(())
    }
}
