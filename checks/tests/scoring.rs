use pronghorn_checks::config::Config;
use pronghorn_checks::frontier::{Frontier, Key};
use pronghorn_checks::ratio::{Ratios, Verdict};
use pronghorn_checks::score::{Evidence, Score};

fn ratios(values: &[f64]) -> Ratios {
    Ratios::new(values.to_vec()).unwrap()
}

fn change(base_rate: f64, head_rate: f64) -> Evidence {
    let primary = ratios(&[head_rate / base_rate; 6]);
    Evidence { primary, guards: Vec::new(), base_rate, anchor_rate: Some(365.85), frontier: None }
}

fn score(evidence: Evidence) -> String {
    match Config::read("..".as_ref()).unwrap().score.score(&evidence) {
        Score::Reject(_) => "reject".into(),
        Score::Inconclusive(_) => "inconclusive".into(),
        Score::Scored { label, .. } => label.unwrap_or("none".into()),
    }
}

#[test]
fn a_gain_is_sized_against_the_oracle() {
    for (base, head, label) in
        [(480.0, 485.0, "none"), (23.0, 30.0, "XS"), (300.0, 312.0, "XS"), (410.85, 435.41, "L"), (23.0, 167.0, "XL")]
    {
        assert_eq!(score(change(base, head)), label, "{base} to {head}");
    }
    assert_eq!(score(Evidence { anchor_rate: Some(275.81), ..change(300.0, 312.0) }), "M");
    assert_eq!(score(Evidence { anchor_rate: Some(10.0), ..change(300.0, 312.0) }), "M");
    assert_eq!(score(Evidence { primary: ratios(&[0.99, 1.3, 1.3]), ..change(300.0, 390.0) }), "none");
}

#[test]
fn a_regression_rejects_and_what_is_unknown_is_inconclusive() {
    let guarded = |pairs: &[f64]| Evidence { guards: vec![("guard".into(), ratios(pairs))], ..change(23.0, 167.0) };
    assert_eq!(
        [&[0.97, 0.97, 0.99], &[0.97, 0.97, 1.01], &[0.98, 0.98, 0.99]].map(|pairs| score(guarded(pairs))),
        ["reject", "inconclusive", "XL"]
    );
    assert_eq!(score(Evidence { frontier: Some(26.0), ..change(23.0, 167.0) }), "inconclusive");
    assert_eq!(score(Evidence { anchor_rate: None, ..change(23.0, 167.0) }), "inconclusive");
}

#[test]
fn a_cell_passes_or_fails_only_if_its_range_does() {
    let verdicts = [&[2.0, 2.1][..], &[1.9, 2.1], &[1.8, 1.9], &[1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0]]
        .map(|pairs| ratios(pairs).against(2.0));
    assert_eq!(verdicts, [Verdict::Pass, Verdict::Inconclusive, Verdict::Fail, Verdict::Pass]);
    assert!(Ratios::new(vec![]).is_none() && Ratios::new(vec![1.0, f64::NAN]).is_none());
}

#[test]
fn a_frontier_never_outruns_a_measurement_or_takes_another_models_gain() {
    let root = tempfile::tempdir().unwrap();
    let key = |artifact: &str| Key { artifact: artifact.into(), machine: "H100".into(), cell: "decode 1024x1".into() };
    let steps = [
        ("a", 1.1, 100.0, 100.0),
        ("b", 7.35, 167.0, 100.0),
        ("a", 2.0, 150.0, 150.0),
        ("a", 1.5, 300.0, 225.0),
        ("a", 1.1, 90.0, 225.0),
    ];
    for (index, (artifact, ratio, rate, expected)) in steps.into_iter().enumerate() {
        let mut frontier = Frontier::open(root.path(), "row").unwrap();
        frontier.add_gain(key(artifact), index.to_string(), ratio, rate).unwrap();
        assert_eq!(frontier.rate(&key("a")), Some(expected));
    }
    let mut frontier = Frontier::open(root.path(), "row").unwrap();
    assert!(
        frontier.add_gain(key("a"), "3".into(), 1.5, 300.0).is_err()
            && frontier.reset(key("a"), 80.0, " ".into()).is_err()
    );
    frontier.reset(key("a"), 80.0, "a new driver".into()).unwrap();
    assert_eq!(["a", "b", "c"].map(|artifact| frontier.rate(&key(artifact))), [Some(80.0), Some(167.0), None]);
}

#[test]
fn the_thresholds_read_as_people_save_them_and_an_unknown_key_is_an_error() {
    let text = include_str!("../../.agents/gates.yaml");
    assert_eq!(Config::parse(&format!("\u{feff}{}", text.replace('\n', "  \r\n"))).unwrap().quiet.attempts, 24);
    assert!(Config::parse(&text.replace("guard:", "gaurd:")).err().unwrap().to_string().contains("gaurd"));
}
