//! The parser of specs, and what is worked out from one.

#![no_main]

use pronghorn_checks::document::Document;
use pronghorn_checks::spec::Spec;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    if let Ok(spec) = Document::<Spec>::page("/".as_ref(), file.path().display().to_string()) {
        for gate in &spec.gates {
            drop((spec.resolve(gate).cells(), spec.before(gate), spec.finding(&gate.id, String::new(), "")));
        }
    }
});
