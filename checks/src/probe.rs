//! The real machine and the real time. Nothing here alters the card or signals a process.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::Clock as GpuClock;
use procfs::{CurrentSI, KernelStats};

use crate::quiet::{Clock, CpuCounters, GpuState, Probe, Sample};

pub struct Machine {
    nvml: Option<Nvml>,
}

impl Machine {
    pub fn open() -> Self {
        Self { nvml: Nvml::init().ok() }
    }

    /// The card's name and its driver's version.
    pub fn card(&self) -> Option<String> {
        let nvml = self.nvml.as_ref()?;
        Some(format!("{}, driver {}", nvml.device_by_index(0).ok()?.name().ok()?, nvml.sys_driver_version().ok()?))
    }

    /// Without what the driver reserves, which no program sees.
    pub fn card_bytes(&self) -> Option<u64> {
        let memory = self.nvml.as_ref()?.device_by_index(0).ok()?.memory_info().ok()?;
        Some(memory.used + memory.free)
    }

    pub fn card_bytes_used(&self) -> Option<u64> {
        Some(self.nvml.as_ref()?.device_by_index(0).ok()?.memory_info().ok()?.used)
    }

    fn gpu(&self) -> Option<GpuState> {
        let card = self.nvml.as_ref()?.device_by_index(0).ok()?;
        let reasons = card.current_throttle_reasons().ok()?;
        let slowdowns = ThrottleReasons::SW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
        Some(GpuState {
            contexts: card.running_compute_processes().ok()?.len(),
            utilisation: f64::from(card.utilization_rates().ok()?.gpu) / 100.0,
            slowed: reasons.intersects(slowdowns),
            power_capped: reasons.contains(ThrottleReasons::SW_POWER_CAP),
            clock_mhz: card.clock_info(GpuClock::SM).ok()?,
        })
    }
}

impl Probe for Machine {
    fn sample(&mut self) -> Sample {
        Sample { cpu: cpu(), gpu: self.gpu() }
    }
}

fn cpu() -> Option<CpuCounters> {
    let time = KernelStats::current().ok()?.total;
    let busy =
        time.user + time.nice + time.system + [time.irq, time.softirq, time.steal].into_iter().flatten().sum::<u64>();
    let total = busy + time.idle + time.iowait.unwrap_or(0);
    // Some sandboxes have the file, with zeros in it.
    (total > 0).then_some(CpuCounters { total, busy, own: own_ticks()?, throttled: throttled() })
}

fn own_ticks() -> Option<u64> {
    let stats = procfs::process::all_processes().ok()?.filter_map(|process| process.ok()?.stat().ok());
    let stats: HashMap<_, _> = stats.map(|stat| (stat.pid, stat)).collect();
    let is_ours = |pid| {
        let ancestors = std::iter::successors(Some(pid), |pid| stats.get(pid).map(|stat| stat.ppid));
        ancestors.take(stats.len()).any(|pid| pid as u32 == std::process::id())
    };
    let ours = stats.values().filter(|stat| is_ours(stat.pid));
    Some(ours.map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64).sum())
}

fn throttled() -> Option<Duration> {
    let groups = procfs::process::Process::myself().ok()?.cgroups().ok()?;
    let unified = groups.into_iter().find(|group| group.hierarchy == 0)?.pathname;
    let text =
        std::fs::read_to_string(Path::new("/sys/fs/cgroup").join(unified.trim_start_matches('/')).join("cpu.stat"))
            .ok()?;
    text.lines().find_map(|line| line.strip_prefix("throttled_usec ")?.parse().ok()).map(Duration::from_micros)
}

/// Time since the given moment.
pub struct WallClock(pub Instant);

impl Clock for WallClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }
}
