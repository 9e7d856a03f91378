//! Opens the specs, records and ledgers of commit 39dfa8c, which it takes from git's history, through that commit's
//! public items. If a change breaks it, mend the change and not this file.

use std::fs;
use std::process::Command;

use pronghorn_checks::audit;
use pronghorn_checks::copycat::{Grade, Ledger, Repository};
use pronghorn_checks::frontier::Frontier;
use pronghorn_checks::project::Project;
use pronghorn_checks::ratio::Verdict;
use pronghorn_checks::score::Score;
use pronghorn_checks::spec::Cell;
use serde_json::Value;

const RELEASE: &str = "39dfa8c";

/// That commit has no copycat log of its own. This has each kind of entry, as it wrote them.
const COPYCAT_LOG: &str = r#"{"submitted":{"change":"first","author":"one","base":"a","head":"b"}}
{"submitted":{"change":"second","author":"two","base":"a","head":"c"}}
{"found":{"change":"second","of":"first","grade":"copy","similarity":{"lines":20,"containment":0.9,"function":0.95,"levenshtein":0.9,"cosine":0.9}}}
{"submitted":{"change":"third","author":"two","base":"a","head":"d"}}
{"found":{"change":"third","of":"first","grade":"warning","similarity":{"lines":20,"containment":0.8,"function":0.5,"levenshtein":0.7,"cosine":0.7}}}
{"cleared":{"change":"third","of":"first","why":"shared by agreement"}}
"#;

fn released() -> (tempfile::TempDir, Project) {
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("release.tar");
    let mut git = Command::new("git");
    git.current_dir("..").args(["archive", "--output"]).arg(&archive).args([RELEASE, ".agents", "oracles", "records"]);
    assert!(git.status().unwrap().success(), "this needs a clone whose history has {RELEASE}");
    assert!(Command::new("tar").arg("-xf").arg(archive).current_dir(&folder).status().unwrap().success());
    let project = Project::read(folder.path()).unwrap();
    (folder, project)
}

#[test]
fn the_released_records_open_whole_and_are_judged_as_they_were() {
    let (folder, project) = released();
    let findings = [audit::records(&project), audit::oracles(&project)];
    let findings: Vec<_> = project.unreadable.iter().chain(findings.iter().flatten()).collect();
    assert!(findings.is_empty(), "{findings:#?}");
    assert_eq!((project.specs.len(), project.records.len()), (4, 130));
    for record in &project.records {
        let stored: Value = serde_json::from_slice(&fs::read(folder.path().join(&record.path)).unwrap()).unwrap();
        assert_eq!(serde_json::to_value(&record.value).unwrap(), stored, "{}", record.path);
    }

    let gates = project.specs.iter().flat_map(|spec| spec.gates.iter().map(|gate| project.verdict(spec, gate)));
    assert_eq!(gates.collect::<Vec<_>>(), [Some(Verdict::Pass); 70]);
    let spec = project.spec("qwen3-moe").unwrap();
    let result = project.result(spec, spec.gate("decode").unwrap(), Cell { context: 1024, concurrency: 128 });
    assert_eq!(format!("{:.2}", result.unwrap().figure), "3.22");
}

#[test]
fn the_released_scores_and_ledgers_open() {
    let (folder, project) = released();
    let scores: Vec<_> = project.scores().map(Result::unwrap).collect();
    assert_eq!(scores.len(), 2);
    let frontier = Frontier::open(folder.path(), "cpu-floor").unwrap();
    assert_eq!(frontier.rate(&scores[0].key().unwrap()).map(f64::round), Some(463.0));
    let Score::Scored { label, gain } = scores[0].score(&project, &frontier).unwrap() else {
        panic!("it has no score")
    };
    assert_eq!((label.as_deref(), format!("{gain:.4}")), (Some("L"), "0.0935".into()));

    fs::write(folder.path().join("records/copycat.jsonl"), COPYCAT_LOG).unwrap();
    let repository = Repository(folder.path().into());
    let ledger = Ledger::open(&repository, &project.config.copycat).unwrap();
    assert_eq!(ledger.findings("second")[0].grade, Grade::Copy);
    assert_eq!((ledger.strikes("one"), ledger.strikes("two")), (0, 2));
}
