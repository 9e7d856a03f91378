//! The harness on a pretend machine with a pretend clock. Nothing here sleeps, or depends on the host's load.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use pronghorn_checks::config::Config;
use pronghorn_checks::pairs::{Arm, Harness, Leg, Outcome, Runner, kept_pairs};
use pronghorn_checks::quiet::{Clock, CpuCounters, GpuState, Probe, Sample, Signal};

/// Changes what one interval adds to the counters, and the GPU's state, given the number of the leg that is running.
type Disturbance = fn(Option<usize>, &mut CpuCounters, &mut GpuState);

struct World {
    disturb: Disturbance,
    now: Cell<Duration>,
    counters: Cell<CpuCounters>,
    gpu: Cell<GpuState>,
    legs: Cell<usize>,
    running_until: Cell<Option<Duration>>,
}

impl Clock for World {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn sleep(&self, time: Duration) {
        self.now.update(|now| now + time);
        // Our own engine takes the whole machine, which must not count against it.
        let leg = self.running_until.get().map(|_| self.legs.get());
        let own = if leg.is_some() { 95 } else { 0 };
        let mut added = CpuCounters { total: 100, busy: own + 2, own, throttled: Some(Duration::ZERO) };
        let mut gpu = GpuState { contexts: leg.iter().len(), utilisation: own as f64 / 100.0, ..GpuState::default() };
        (self.disturb)(leg, &mut added, &mut gpu);
        self.gpu.set(gpu);
        self.counters.update(|old| CpuCounters {
            total: old.total + added.total,
            busy: old.busy + added.busy,
            own: old.own + added.own,
            throttled: Some(old.throttled.unwrap_or_default() + added.throttled.unwrap_or_default()),
        });
    }
}

impl Probe for &World {
    fn sample(&mut self) -> Sample {
        Sample { cpu: Some(self.counters.get()), gpu: Some(self.gpu.get()) }
    }
}

/// A leg measures its own number.
impl Runner for &World {
    type Measured = usize;

    fn start(&mut self, _: Arm) -> Result<()> {
        self.legs.update(|legs| legs + 1);
        self.running_until.set(Some(self.now() + Duration::from_secs(10)));
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        self.running_until.update(|end| end.filter(|&end| end > self.now()));
        Ok(self.running_until.get().is_none().then(|| self.legs.get()))
    }
}

fn world(disturb: Disturbance) -> World {
    World {
        disturb,
        now: Cell::default(),
        counters: Cell::default(),
        gpu: Cell::default(),
        legs: Cell::default(),
        running_until: Cell::default(),
    }
}

fn run(world: &World, pairs: usize, legs: &mut Vec<Leg<usize>>) -> Outcome {
    let rules = Config::read("..".as_ref()).unwrap().quiet;
    let mut harness =
        Harness { rules: &rules, watched: [Signal::Cpu, Signal::Gpu].into(), probe: &mut &*world, clock: world };
    let mut saved = legs.len();
    let save = |legs: &[Leg<usize>]| {
        saved = legs.len();
        Ok(())
    };
    let outcome = harness.run(&mut &*world, pairs, legs, save).unwrap();
    assert_eq!(saved, legs.len());
    outcome
}

#[test]
fn pairs_alternate_and_a_run_can_resume() {
    let (world, mut legs) = (world(|_, _, _| {}), Vec::new());
    assert!(run(&world, 1, &mut legs) == Outcome::Completed && run(&world, 3, &mut legs) == Outcome::Completed);
    assert_eq!(kept_pairs(&legs), [(&1, &2), (&4, &3), (&5, &6)]);
}

#[test]
fn a_contended_leg_takes_its_whole_pair_out_of_the_summary() {
    let disturbances: [(&str, Disturbance); 5] = [
        ("other work took", |leg, cpu, _| cpu.own -= if leg == Some(2) { 20 } else { 0 }),
        ("stalled", |leg, cpu, _| cpu.total = if leg == Some(2) { 0 } else { 100 }),
        ("throttled", |leg, cpu, _| cpu.throttled = (leg == Some(2)).then_some(Duration::from_millis(10))),
        ("another process", |leg, _, gpu| gpu.contexts += usize::from(leg == Some(2))),
        ("heat", |leg, _, gpu| gpu.slowed = leg == Some(2)),
    ];
    for (reason, disturb) in disturbances {
        let mut legs = Vec::new();
        assert_eq!(run(&world(disturb), 2, &mut legs), Outcome::Completed);
        assert!(legs[..2].iter().all(|leg| leg.discarded.as_ref().unwrap().contains(reason)), "{legs:?}");
        assert_eq!(kept_pairs(&legs), [(&3, &4), (&6, &5)]);
    }
}

#[test]
fn giving_up_and_finding_no_window_are_told_apart() {
    let mut legs = Vec::new();
    assert_eq!(run(&world(|leg, cpu, _| cpu.own *= u64::from(leg.is_none())), 2, &mut legs).exit_code(), Some(2));
    assert!(legs.len() == 24 && kept_pairs(&legs).is_empty());

    let disturbances: [Disturbance; 2] = [|_, cpu, _| cpu.busy += 50, |_, _, gpu| gpu.utilisation = 0.5];
    for busy in disturbances.map(world) {
        assert_eq!(run(&busy, 2, &mut Vec::new()).exit_code(), Some(4));
        assert_eq!((busy.legs.get(), busy.now().as_secs()), (0, 600));
    }
}

#[test]
fn a_missing_signal_refuses_the_run_unless_it_is_not_watched() {
    struct Nothing;
    impl Probe for Nothing {
        fn sample(&mut self) -> Sample {
            Sample::default()
        }
    }
    let (world, rules) = (world(|_, _, _| {}), Config::read("..".as_ref()).unwrap().quiet);
    for (watched, runs) in [(vec![Signal::Gpu], false), (vec![], true)] {
        let mut harness =
            Harness { rules: &rules, watched: watched.into_iter().collect(), probe: &mut Nothing, clock: &world };
        assert_eq!(harness.run(&mut &world, 1, &mut Vec::new(), |_| Ok(())).is_ok(), runs);
    }
}
