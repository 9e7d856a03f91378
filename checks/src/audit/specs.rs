//! A spec against itself, the oracles and the compiled tests.

use std::collections::HashSet;

use super::Auditor;
use crate::document::Finding;
use crate::oracle::Tool;
use crate::project::Project;
use crate::ratio::Verdict;
use crate::scenario::{BANDWIDTH_SHARE, CARD_GIB, DETERMINISTIC, HOST_GIB, Load, OF_THE_HARNESS, PREFIX_CACHE};
use crate::spec::{Axis, Gate, Spec, State, Stricter};

/// `tests` are the names in the compiled test list.
pub fn specs(project: &Project, tests: &HashSet<&str>) -> Vec<Finding> {
    let mut findings = thresholds(project);
    for spec in &project.specs {
        let audit = &mut Auditor { document: spec, findings: &mut findings };
        audit.require(spec.row == spec.stem(), "row:", "the row is not the file's name", "make them the same");
        names(audit, project, spec);
        let done = spec.waves.iter().filter(|wave| wave.done).map(|wave| &wave.test);
        for test in done.chain(spec.decisions.iter().map(|decision| &decision.test)) {
            audit.require(
                tests.contains(test.as_str()),
                test,
                format!("there is no test {test}"),
                "name one that is compiled",
            );
        }
        spec.gates.iter().for_each(|each| gate(audit, project, spec, each));

        audit.require(
            spec.state != State::Blocked || spec.why.is_some(),
            "state:",
            "it is blocked with no reason",
            "add `why`",
        );
        let finished = spec.waves.iter().all(|wave| wave.done)
            && spec.gates.iter().all(|gate| project.verdict(spec, gate) == Some(Verdict::Pass))
            && spec.owed.is_empty();
        let problem = "it is done, with an unfinished wave, an unpassed gate or an owed run";
        audit.require(spec.state != State::Done || finished, "state:", problem, "set it to active");
    }
    findings
}

fn names(audit: &mut Auditor<Spec>, project: &Project, spec: &Spec) {
    let waves = spec.waves.iter().map(|wave| &wave.id);
    let gates = spec.gates.iter().map(|gate| &gate.id);
    let others = spec.levers.iter().map(|lever| &lever.id).chain(spec.decisions.iter().map(|decision| &decision.id));
    let mut seen = HashSet::new();
    for id in waves.clone().chain(gates).chain(others) {
        audit.require(seen.insert(id), &format!("id: {id}"), format!("{id} is a duplicate id"), "rename one");
    }
    let mut known =
        |holds, id: &str| audit.require(holds, id, format!("{id} is a dangling name"), "name something that exists");
    let is_wave = |id: &String| waves.clone().any(|wave| wave == id);
    for gate in &spec.gates {
        gate.after.iter().for_each(|id| known(is_wave(id) || spec.gate(id).is_some(), id));
        gate.next.iter().for_each(|id| known(spec.levers.iter().any(|lever| lever.id == *id), id));
        // The card chooses the kernels, so a row has no such decision for a gate to overrule.
        let overruled = gate.decisions.keys().filter(|id| *id != "kernels" || !gate.is_portable());
        // Nor has a row any of those that the harness carries out.
        let overruled = overruled.filter(|id| !OF_THE_HARNESS.contains(&id.as_str()));
        overruled.for_each(|id| known(spec.decisions.iter().any(|decision| decision.id == *id), id));
    }
    spec.guards.iter().chain(&spec.anchor).for_each(|row| known(project.spec(row).is_some(), row));
    spec.owed.iter().for_each(|owed| known(spec.gate(&owed.gate).is_some(), &owed.gate));
    for lever in &spec.levers {
        known(is_wave(&lever.wave), &lever.wave);
        if let Some(reading) = &lever.basis.reading {
            known(project.oracle(&reading.oracle).is_some(), &reading.oracle);
        }
        lever.basis.measured.iter().for_each(|path| known(project.record(path).is_some(), path));
    }
    for lever in spec.levers.iter().filter(|lever| lever.basis.reading.is_none() && lever.basis.measured.is_none()) {
        audit.require(
            false,
            &format!("id: {}", lever.id),
            format!("lever {} has no basis", lever.id),
            "give a reading or a record",
        );
    }
}

/// A stricter threshold that applies to no cell would turn a failure into a pass, so `gate` checks these too.
pub fn thresholds(project: &Project) -> Vec<Finding> {
    let mut findings = Vec::new();
    for spec in &project.specs {
        let audit = &mut Auditor { document: spec, findings: &mut findings };
        spec.stricter.iter().for_each(|each| stricter(audit, spec, each));
    }
    findings
}

fn stricter(audit: &mut Auditor<Spec>, spec: &Spec, stricter: &Stricter) {
    let Stricter { gate: id, context, concurrency, threshold } = stricter;
    let mut require = |holds, problem: &str, fix| {
        audit.require(holds, "stricter:", format!("the stricter threshold {threshold} of {id} {problem}"), fix)
    };
    let Some(gate) = spec.gate(id) else { return require(false, "names no gate", "name one that exists") };
    let has_contexts = context.iter().all(|size| gate.context.contains(size));
    let has_concurrencies = concurrency.iter().all(|size| gate.concurrency.contains(size));
    require(has_contexts && has_concurrencies, "names a cell that the gate lacks", "list only the gate's sizes");
    let is_higher = gate.threshold.is_some_and(|usual| *threshold > usual);
    require(is_higher, "is not above the gate's own", "raise it, or take it out");
}

fn gate(audit: &mut Auditor<Spec>, project: &Project, spec: &Spec, gate: &Gate) {
    let mut require = |holds, problem: &str, fix| {
        audit.require(holds, &format!("id: {}", gate.id), format!("gate {} {problem}", gate.id), fix)
    };
    let before = spec.before(gate);
    require(!before.contains(&&gate.id), "is in a cycle", "take one link out of `after`");
    let sizes = gate.context.iter().chain(&gate.concurrency).chain([&gate.generate]);
    require(
        !gate.cells().is_empty() && sizes.min() > Some(&0),
        "has no cells, or an empty one",
        "give contexts and concurrencies",
    );
    if gate.axis != Axis::Accuracy {
        let accuracy = before.iter().filter_map(|id| spec.gate(id)).any(|earlier| earlier.axis == Axis::Accuracy);
        require(accuracy, "does not come after accuracy", "add an accuracy gate to `after`");
    }
    if gate.axis == Axis::FirstStart {
        let timed = gate.most_seconds > Some(0.0) && gate.threshold.is_none();
        require(timed, "is not held to a time", "give `most_seconds`, and no threshold");
    } else {
        require(gate.axis == Axis::Accuracy || gate.threshold > Some(0.0), "has no threshold", "add one");
        require(gate.most_seconds.is_none(), "has `most_seconds` and is no first start", "take it out");
    }
    if gate.acceptance().is_some() {
        require(gate.axis == Axis::Serving, "has synthetic acceptance and is not served", "use the axis `serving`");
        let usable = gate.acceptance_rates().is_some();
        require(usable, "has unusable acceptance rates", "give three chances that never rise, with no blanks");
    }
    let gate = &spec.resolve(gate);
    require(gate.load().is_some(), "has an unknown workload", "use `topics`, `agents` or `images`");
    for (id, gib) in [(CARD_GIB, gate.card_gib()), (HOST_GIB, gate.host_gib())] {
        require(
            gib.is_some() == gate.decisions.contains_key(id),
            &format!("has an unusable {id}"),
            "give a whole number",
        );
    }
    for id in [PREFIX_CACHE, DETERMINISTIC].into_iter().filter(|id| gate.decisions.contains_key(*id)) {
        require(gate.options().contains(&id), &format!("has an unusable {id}"), "give `on`, or take it out");
    }
    if gate.decisions.contains_key(BANDWIDTH_SHARE) {
        let usable = gate.axis == Axis::Decode && gate.bandwidth_share().is_some();
        require(usable, &format!("has an unusable {BANDWIDTH_SHARE}"), "give a decode gate a number from 0 to 1");
    }
    let needs_a_server = gate.load() != Some(Load::Plain) || gate.card_gib().is_some() || gate.caches_prompts();
    require(
        Tool::of(gate.axis) == Tool::Server || !needs_a_server,
        "has a scenario and is not served",
        "use a served axis",
    );
    require(!(gate.is_scenario() && gate.is_drafting()), "has both a scenario and drafts", "make it two gates");
    if gate.is_against_base() {
        require(!gate.options().is_empty(), "has no option that its denominator lacks", "give it one");
        return;
    }
    if gate.is_against_plain() {
        let differs = gate.axis == Axis::Prefill || gate.acceptance().is_some();
        require(differs, "cannot be held to plain Pronghorn", "use the axis `prefill`, or give synthetic acceptance");
        return;
    }
    let scope = project.oracle(&gate.denominator).map(|oracle| &oracle.scope);
    require(scope.is_some(), "has an unregistered denominator", "add its page to oracles/");
    let in_scope =
        scope.is_none_or(|scope| scope.axes.contains(&gate.axis) && scope.architectures.contains(&spec.architecture));
    require(in_scope, "is out of its denominator's scope", "choose another denominator");
}
