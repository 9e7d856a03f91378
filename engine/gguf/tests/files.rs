use std::fs;
use std::path::Path;

use pronghorn_gguf::{AnyFormat, AnyTensorEntry, Format, Gguf, Metadata, TensorEntry, write, write_any_format};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn write_sample(path: &Path, names: &[&str], mut metadata: Metadata) -> Metadata {
    metadata.insert("words", vec!["a", "bc"]);
    metadata.insert("big", u64::MAX);
    let entry = |name: &&str| TensorEntry { name: (*name).into(), dims: vec![32, 3], format: Format::Q8_0 };
    let tensors: Vec<_> = names.iter().map(entry).collect();
    write(path, &metadata, &tensors, |index, _, bytes| bytes.fill(names[index].as_bytes()[0])).unwrap();
    metadata
}

fn sample_bytes() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    write_sample(&folder.path().join("m.gguf"), &["x", "y"], Metadata::default());
    fs::read(folder.path().join("m.gguf")).unwrap()
}

fn open_bytes(bytes: &[u8]) -> Result<Gguf, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Gguf::open(&file).map_err(|error| error.to_string())
}

#[test]
fn a_file_has_no_name_until_it_is_whole_so_a_signal_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    let tensors = [TensorEntry { name: "x".into(), dims: vec![1], format: Format::F32 }];
    for earlier_files in [0, 1] {
        let count = || fs::read_dir(&folder).unwrap().count();
        write(&path, &Metadata::default(), &tensors, |_, _, _| assert_eq!(count(), earlier_files)).unwrap();
        assert!(count() == 1 && Gguf::open(&path).is_ok());
    }
}

#[test]
fn bytes_are_read_from_the_file_that_was_opened_even_if_it_has_been_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    let tensors = ["x", "y"].map(|name| TensorEntry { name: name.into(), dims: vec![4, 4], format: Format::F32 });
    let count_from =
        |first: u8, bytes: &mut [u8]| bytes.iter_mut().zip(first..).for_each(|(byte, value)| *byte = value);
    write(&path, &Metadata::default(), &tensors, |index, _, bytes| count_from(100 * index as u8, bytes)).unwrap();
    let file = Gguf::open(&path).unwrap();
    write_sample(&path, &["x", "y"], Metadata::default());

    let tensor = file.tensor("y").unwrap();
    let mut read = [0; 3];
    tensor.read_bytes(5, &mut read);
    assert_eq!(read, [105, 106, 107]);
    tensor.select_rows(&[2]).unwrap().read_bytes(5, &mut read);
    assert_eq!(read, [137, 138, 139]);
}

#[test]
fn a_format_that_is_not_supported_is_named() {
    let mut bytes = sample_bytes();
    let shape = [32u64.to_le_bytes(), 3u64.to_le_bytes()].concat();
    let at = bytes.windows(shape.len()).position(|window| window == shape).unwrap() + shape.len();
    for (code, name) in [(9, "Q8_1"), (15, "Q8_K"), (28, "F64"), (200, "unknown")] {
        bytes[at] = code;
        assert!(open_bytes(&bytes).err().unwrap().contains(&format!("({name})")));
    }
}

#[test]
fn open_gives_only_tensors_that_have_a_format() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for &format in AnyFormat::ALL {
        let tensors = [AnyTensorEntry { name: "x".into(), dims: vec![256], format }];
        write_any_format(file.path(), &Metadata::default(), &tensors, |_, _, _| {}).unwrap();
        assert_eq!(Gguf::open_any_format(&file).unwrap().tensors()[0].any_format(), format);
        match Gguf::open(&file) {
            Ok(opened) => assert_eq!(opened.tensors()[0].format().any(), format),
            Err(error) => assert!(format.fixed().is_none() && error.to_string().contains(&format!("({format})"))),
        }
    }
    assert_eq!(Format::ALL.len(), 23);
}

#[test]
fn a_scale_tensor_multiplies_each_expert_and_a_wrong_one_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let open_with = |scales: &[f32]| {
        let entry =
            |name: &str, dims: &[usize]| TensorEntry { name: name.into(), dims: dims.into(), format: Format::F32 };
        let tensors = [entry("x.scale", &[scales.len()]), entry("x.weight", &[2, 1, 2]), entry("y.scale", &[1])];
        let fill = |index, _, bytes: &mut [u8]| {
            let mut values = if index == 0 { scales.iter() } else { [1.0, 2.0, 3.0, 4.0].iter() };
            Format::F32.fill_floats(bytes, || *values.next().unwrap());
        };
        write(file.path(), &Metadata::default(), &tensors, fill).unwrap();
        Gguf::open_any_format(&file).map_err(|error| error.to_string())
    };
    assert!(open_with(&[0.5]).err().unwrap().contains("x.scale has 1 values, but needs 2"));
    assert!(open_with(&[0.5, f32::NAN]).err().unwrap().contains("x.scale holds NaN"));
    let opened = open_with(&[0.5, 10.0]).unwrap();
    assert_eq!(opened.tensor("x.weight").unwrap().decode(), [0.5, 1.0, 30.0, 40.0]);
    assert!(opened.tensor("x.scale").is_none() && opened.tensor("y.scale").is_some());
    let plain = Gguf::open(&file).unwrap();
    assert!(plain.tensor("x.scale").is_some() && plain.tensor("x.weight").unwrap().scales().is_none());
}

#[test]
fn what_is_written_is_read_back_as_version_3_or_2() {
    let mut bytes = sample_bytes();
    for version in [3, 2] {
        bytes[4] = version;
        let file = open_bytes(&bytes).unwrap();
        assert_eq!(file.metadata().required::<Vec<String>>("words").unwrap(), ["a", "bc"]);
        assert_eq!(file.metadata().required::<u64>("big").unwrap(), u64::MAX);
        assert!(file.metadata().required::<u32>("big").is_err());
        assert_eq!(file.tensor("y").unwrap().bytes(), [b'y'; 102]);
    }
}

#[test]
fn damage_is_named() {
    let whole = sample_bytes();
    let changed = |at: usize, new: &[u8]| [&whole[..at], new, &whole[at + new.len()..]].concat();
    let dims = whole.windows(8).position(|window| window == 32u64.to_le_bytes()).unwrap();
    for (bytes, expected) in [
        (vec![], "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS pointer"),
        (whole[..whole.len() - 40].to_vec(), "cut short: tensor y"),
        (whole[..30].to_vec(), "cut short"),
        (changed(4, &[9]), "version 9"),
        (changed(8, &[0xff; 7]), "tensors"),
        (changed(16, &[0xff; 7]), "metadata keys"),
        (changed(dims, &[33]), "not a whole number of Q8_0 blocks"),
        (changed(dims + 8, &[0xff; 8]), "impossible shape"),
        (changed(dims + 16, &[34]), "TQ1_0"),
    ] {
        let error = open_bytes(&bytes).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn any_shard_opens_the_set_and_a_missing_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = |number: u16| folder.path().join(format!("m-{number:05}-of-00003.gguf"));
    for (index, names) in [(0u16, &[][..]), (1, &["x"]), (2, &["y", "z"])] {
        let mut keys = Metadata::default();
        keys.insert("split.no", index);
        keys.insert("split.count", 3u16);
        write_sample(&path(index + 1), names, keys);
    }
    let set = Gguf::open(path(2)).unwrap();
    assert_eq!((set.tensors().len(), set.metadata().required::<u32>("split.no").unwrap()), (3, 0));
    fs::remove_file(path(3)).unwrap();
    assert!(Gguf::open(path(1)).err().unwrap().to_string().contains("00003-of-00003.gguf: shard 3 of 3 is missing"));
}

#[test]
fn an_interrupted_write_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let tensors = [TensorEntry { name: "x".into(), dims: vec![8], format: Format::F32 }];
    let attempt = || write(&folder.path().join("m.gguf"), &Metadata::default(), &tensors, |_, _, _| panic!("stop"));
    assert!(std::panic::catch_unwind(attempt).is_err());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_corrupted_header_is_refused_or_stays_inside_the_file(edits in prop::collection::vec((0..200usize, any::<u8>()), 1..4)) {
        static WHOLE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(sample_bytes);
        let mut bytes = WHOLE.clone();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        for tensor in open_bytes(&bytes).iter().flat_map(Gguf::tensors) {
            prop_assert_eq!(tensor.decode().len(), tensor.dims().iter().product::<usize>());
        }
    }
}

#[test]
fn selected_rows_are_a_copy_that_outlives_a_release() {
    let file = Gguf::open("../cli/tests/fixtures/llama.gguf").unwrap();
    let tensor = file.tensor("token_embd.weight").unwrap();
    let reversed: Vec<_> = (0..tensor.dims()[1]).rev().collect();
    let copy = tensor.select_rows(&reversed).unwrap();
    let addresses = copy.bytes().as_ptr_range();
    copy.release(addresses.start.addr()..addresses.end.addr());
    assert!(copy.decode().chunks(copy.dims()[0]).eq(tensor.decode().chunks(tensor.dims()[0]).rev()));
}
