//! The sample grammars of the pinned llama.cpp, against the verdicts that oracles/gbnf.py had from it.

use std::sync::Arc;

use pronghorn_chat::{Guide, Guides, Place, Shape, Tokenizer};
use pronghorn_gguf::Gguf;
use serde_json::Value;

const GRAMMARS: &str = "../../target/oracles/llama.cpp/grammars";
/// Its vocabulary has every byte and a few pairs, so masks are cheap.
const MODEL: &str = "../cli/tests/fixtures/llama.gguf";

/// Whether the masks let a model write `text` and end there.
fn allows(mut guide: Guide, tokenizer: &Tokenizer, text: &str) -> bool {
    let is_allowed = |guide: &mut Guide, token: u32| {
        guide.allowed().unwrap().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
    };
    for token in tokenizer.encode(text, false) {
        if !is_allowed(&mut guide, token) {
            return false;
        }
        guide.take(token).unwrap();
    }
    is_allowed(&mut guide, tokenizer.endings()[0])
}

#[test]
fn llama_cpps_sample_grammars_accept_and_refuse_what_they_do_there() {
    let verdicts: Value = serde_json::from_str(include_str!("gbnf.json")).unwrap();
    let tokenizer = Arc::new(Tokenizer::new(Gguf::open(MODEL).unwrap().metadata()).unwrap());
    let guides = Guides::new(tokenizer.clone());
    let files = std::fs::read_dir(GRAMMARS).expect("run oracles/llama_cpp.py fetch").map(|file| file.unwrap().path());
    let samples: Vec<_> = files.filter(|path| path.extension().is_some_and(|ending| ending == "gbnf")).collect();
    assert_eq!(samples.len(), verdicts.as_object().unwrap().len());
    for path in samples {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut shape = Shape::default();
        shape.gbnf = Some(std::fs::read_to_string(&path).unwrap());
        let guide = guides.guide(Place::Answer, None, &shape).unwrap().unwrap();
        for (verdict, fits) in [("accepted", true), ("refused", false)] {
            let texts = verdicts[name][verdict].as_array().unwrap();
            assert!(texts.len() >= 5, "{name} has few texts that are {verdict}");
            for text in texts.iter().map(|text| text.as_str().unwrap()) {
                assert_eq!(allows(guide.clone(), &tokenizer, text), fits, "{name}: {text:?}");
            }
        }
    }
}
