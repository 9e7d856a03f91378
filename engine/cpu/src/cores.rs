//! How many threads suit the machine.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::path::Path;

/// One for each physical core that the process may use, within its control group's quota. Two threads on one core would
/// share its vector units, and only add to the waiting.
pub fn default_threads() -> usize {
    // The standard library knows the affinity and the quota, but counts hardware threads.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    physical_cores(&status, Path::new("/sys/devices/system/cpu")).map_or(allowed, |cores| cores.min(allowed))
}

/// Of the CPUs that a process's status allows. None if the system does not say.
fn physical_cores(status: &str, cpus: &Path) -> Option<usize> {
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let mut cores = BTreeSet::new();
    for range in allowed.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        // A CPU that is offline has no topology.
        let siblings = |cpu| read_to_string(cpus.join(format!("cpu{cpu}/topology/thread_siblings_list"))).ok();
        cores.extend((first.parse::<u32>().ok()?..=last.parse().ok()?).filter_map(siblings));
    }
    (!cores.is_empty()).then_some(cores.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_threads_of_one_core_count_once_and_only_if_they_are_allowed() {
        let cpus = tempfile::tempdir().unwrap();
        for (cpu, siblings) in ["0,2", "1,3", "0,2", "1,3", "4", "5"].into_iter().enumerate() {
            let topology = cpus.path().join(format!("cpu{cpu}/topology"));
            std::fs::create_dir_all(&topology).unwrap();
            std::fs::write(topology.join("thread_siblings_list"), siblings).unwrap();
        }
        let count = |allowed| physical_cores(&format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n"), cpus.path());
        assert_eq!(["0-5", "0-63", "0,2", "0-1,3,5"].map(count), [Some(4), Some(4), Some(1), Some(3)]);
        assert_eq!(["8-9", "", "all"].map(count), [None; 3]);
    }
}
