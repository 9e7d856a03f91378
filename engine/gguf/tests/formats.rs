use pronghorn_gguf::{AnyFormat, Gguf, Random};

/// The file pairs random blocks of each format with what the `gguf` Python package decodes them to.
#[test]
fn decoders_equal_the_gguf_package_bit_for_bit() {
    let file = Gguf::open_any_format("tests/blocks.gguf").unwrap();
    for &format in AnyFormat::ALL {
        let bits = |name: &str| file.tensor(name).unwrap().decode().into_iter().map(f32::to_bits).collect::<Vec<_>>();
        assert_eq!(file.tensor(format.name()).unwrap().any_format(), format);
        assert!(bits(format.name()) == bits(&format!("{format}.decoded")), "{format}");
    }
}

#[test]
fn random_weights_are_centred_and_have_the_spread_asked_for() {
    for &format in AnyFormat::ALL {
        let mut values = vec![0.0; 1 << 16];
        let mut bytes = vec![0; format.bytes(values.len())];
        format.fill_random(&mut bytes, 0.02, &mut Random::new(5));
        format.decode(&bytes, &mut values);
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        let spread = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
        assert!(mean.abs() < 0.001 && (0.015..0.027).contains(&spread), "{format}: {mean} {spread}");
    }
}
