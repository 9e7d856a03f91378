//! Every instruction set of this processor against the scalar twin.

use std::time::{Duration, Instant};

use pronghorn_gguf::{AnyTensorEntry, Gguf, Metadata, Random};

use super::*;

/// Past one panel of the widest kernel, and not a whole number of any.
const ROWS: usize = 43;

/// `dims` is the columns, the rows and perhaps the experts.
fn matrix(format: AnyFormat, dims: &[usize], fill: impl Fn(&mut [u8]) + Sync) -> Matrix {
    let file = tempfile::NamedTempFile::new().unwrap();
    let entry = AnyTensorEntry { name: "weights".into(), dims: dims.to_vec(), format };
    pronghorn_gguf::write_any_format(file.path(), &Metadata::default(), &[entry], |_, _, bytes: &mut [u8]| fill(bytes))
        .unwrap();
    Matrix::new(Gguf::open_any_format(file.path()).unwrap().tensors()[0].clone())
}

fn random_matrix(format: AnyFormat, dims: &[usize]) -> Matrix {
    matrix(format, dims, |bytes| format.fill_random(bytes, 0.1, &mut Random::new(1)))
}

fn odd_columns(format: AnyFormat) -> usize {
    if format.is_float() { 77 } else { 3 * format.block_weights() }
}

/// Whole numbers that reach 127 in each run of 32, times a power of two for the run. They survive rounding, so the twin
/// must agree closely. The first tokens have every sum at its largest, an outlier among small values, and only zeros.
fn activations(tokens: usize, columns: usize) -> Vec<f32> {
    let mut random = Random::new(3);
    let value = |at: usize| {
        let (token, run, is_peak) = (at / columns, at % columns / 32, at % columns % 32 == 3);
        let integer = if is_peak { 127.0 } else { random.below(255) as f32 - 127.0 };
        match token {
            0 => 127.0,
            1 => -127.0,
            2 if run == 1 => 1024.0 * if is_peak { integer } else { integer.signum() },
            3 => 0.0,
            _ => integer * [0.25, 1.0, 32.0][(token + run) % 3],
        }
    };
    (0..tokens * columns).map(value).collect()
}

fn fast_multipliers() -> Vec<(crate::InstructionSet, Multiplier)> {
    let multipliers = Isa::available().map(|(set, isa)| (set, Multiplier::new(2, isa, false).unwrap()));
    multipliers.filter(|(_, multiplier)| multiplier.is_fast()).collect()
}

/// Each token is held to its own size, so that the large ones do not hide the errors of the small.
fn assert_matches_twin(matrix: &Matrix, input: &[f32], got: &[f32], what: &str) {
    let expected = Multiplier::new(1, Isa::Scalar, true).unwrap().one(matrix, input);
    assert_eq!(got.len(), expected.len(), "{what}");
    for (token, (got, expected)) in got.chunks(matrix.rows()).zip(expected.chunks(matrix.rows())).enumerate() {
        let tolerance = 1e-5 * dot(expected, expected).sqrt();
        assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance), "{what}, token {token}");
    }
}

#[test]
fn every_instruction_set_matches_the_twin_in_every_format_packed_or_not_in_batches_of_any_size() {
    for (set, mut fast) in fast_multipliers() {
        for &format in AnyFormat::ALL {
            let (columns, what) = (odd_columns(format), format!("{set}, {format}"));
            let (matrix, input) = (random_matrix(format, &[columns, ROWS]), activations(TILE_TOKENS + 7, columns));
            fast.repack(&[&matrix], matrix.total_bytes() / 2, true);
            assert!(fast.repacked.panels(&matrix, 0).is_none(), "{what}");
            let got = fast.one(&matrix, &input);
            assert_matches_twin(&matrix, &input, &got, &what);

            fast.repack(&[&matrix], usize::MAX, true);
            assert_eq!(fast.repacked.panels(&matrix, 0).is_some(), !format.is_float(), "{what}");
            for together in [1, 2, 3, 7] {
                let batches = input[..7 * columns].chunks(together * columns);
                let results: Vec<f32> = batches.flat_map(|batch| fast.one(&matrix, batch)).collect();
                assert!(results == got[..7 * ROWS], "{what}, {together} at a time");
            }
        }
        eprintln!("{set} matches the twin");
    }
}

/// Random blocks never have all their codes at one end, which is where a sum of 16 bits would overflow.
#[test]
fn the_largest_codes_overflow_no_instruction_set() {
    for (set, fast) in fast_multipliers() {
        for &format in AnyFormat::ALL.iter().filter(|format| !format.is_float()) {
            for byte in [0xff, 0x7f, 0x80, 0x00] {
                let matrix = matrix(format, &[format.block_weights(), 1], |block| fill_codes(format, block, byte));
                let input = activations(2, format.block_weights());
                assert_matches_twin(&matrix, &input, &fast.one(&matrix, &input), &format!("{set}, {format}, {byte}"));
            }
        }
    }
}

/// A random block with this value in every byte that is no part of its factors.
fn fill_codes(format: AnyFormat, block: &mut [u8], byte: u8) {
    let factors = |block: &[u8]| {
        let mut unpacked = pronghorn_gguf::Unpacked::default();
        format.unpack(block, &mut unpacked);
        unpacked.factors
    };
    format.fill_random(block, 0.1, &mut Random::new(1));
    let original = factors(block);
    for at in 0..block.len() {
        let before = std::mem::replace(&mut block[at], byte);
        if factors(block) != original {
            block[at] = before;
        }
    }
}

#[test]
fn nan_reaches_the_results_of_its_own_token_and_no_other() {
    for (set, fast) in fast_multipliers() {
        for format in [AnyFormat::Q8_0, AnyFormat::Q4_K, AnyFormat::F16] {
            let (matrix, mut input) = (random_matrix(format, &[256, 5]), activations(6, 256));
            input[4 * 256 + 100] = f32::NAN;
            let results = fast.one(&matrix, &input);
            assert!(results.iter().enumerate().all(|(at, result)| result.is_nan() == (at / 5 == 4)), "{set}, {format}");
        }
    }
}

#[test]
fn an_expert_is_packed_at_its_first_use_or_by_an_idle_thread_and_gives_the_same_bits_either_way() {
    let (dense, experts) =
        (random_matrix(AnyFormat::Q4_K, &[256, ROWS]), random_matrix(AnyFormat::Q4_K, &[256, ROWS, 3]));
    let input = activations(6, 256);
    for (set, isa) in Isa::available().skip(1) {
        let packed = |multiplier: &Multiplier| [0, 1, 2].map(|at| multiplier.repacked.panels(&experts, at).is_some());
        let multiply =
            |multiplier: &Multiplier, index| multiplier.all(&[Matmul { matrix: &experts, index, input: &input }]);
        let start = |threads, budget, waits| {
            let mut multiplier = Multiplier::new(threads, isa, false).unwrap();
            multiplier.repack(&[&dense, &experts], budget, waits);
            multiplier
        };
        let (from_file, lone, helped) = (start(1, 0, true), start(1, usize::MAX, false), start(3, usize::MAX, false));
        assert_eq!(packed(&start(1, usize::MAX, true)), [true; 3], "{set}");
        assert!(lone.repacked.panels(&dense, 0).is_some() && packed(&lone) == [false; 3], "{set}");
        assert!(multiply(&lone, 1) == multiply(&from_file, 1), "{set}");
        assert_eq!(packed(&lone), [false, true, false], "{set}");

        let began = Instant::now();
        while packed(&helped) != [true; 3] {
            assert!(began.elapsed() < Duration::from_secs(60), "{set}: idle threads leave the experts unpacked");
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!((0..3).all(|index| multiply(&helped, index) == multiply(&from_file, index)), "{set}");
    }
}
