//! The host's memory: how much can be had, and how it is kept.

use std::path::Path;

use procfs::process::Process;
use procfs::{Current, Meminfo};

use crate::Preferences;

/// The hierarchy of control groups version 2.
const UNIFIED_HIERARCHY: u32 = 0;

/// The least of what the system has available, the process's quota, and the user's own bound.
pub fn free_memory(preferences: &Preferences) -> usize {
    [available_memory(), memory_quota(), preferences.host_bytes].into_iter().flatten().min().unwrap_or(usize::MAX)
}

fn available_memory() -> Option<usize> {
    Meminfo::current().ok()?.mem_available?.try_into().ok()
}

/// The lowest limit of the control groups that the process is in.
fn memory_quota() -> Option<usize> {
    let groups = Process::myself().ok()?.cgroups().ok()?;
    let group = groups.into_iter().find(|group| group.hierarchy == UNIFIED_HIERARCHY)?;
    let folder = Path::new("/sys/fs/cgroup").join(group.pathname.trim_start_matches('/'));
    let limit = |folder: &Path| std::fs::read_to_string(folder.join("memory.max")).ok()?.trim().parse().ok();
    folder.ancestors().filter_map(limit).min()
}

/// The CPU takes each step's activations from the heap, and the server a long request's parsed body. Left alone, glibc
/// returns them to the system at once, and every page faults again the next time.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 256 << 20)] {
        // SAFETY: `mallopt` takes plain numbers, and changes only where later allocations come from.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
