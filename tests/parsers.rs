//! Fuzzes the parsers as `hack/fuzz` does, but for a few seconds and from a fixed seed.

use fastrand::Rng;
use lab::{Init, in_node};

/// The number of inputs that each parser gets.
const INPUTS: usize = 3000;
/// The bytes that are most likely to change what a parser does.
const SPECIAL_BYTES: &[u8] = b"\0\x01\x7f\x80\xff01257./:@\n";

/// Deletes, repeats or overwrites a few bytes of `input`.
fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    // Prefer a byte that is not zero, because most of a tar header is padding.
    let at = (0..20)
        .map(|_| random.usize(..=input.len()))
        .find(|at| input.get(*at) != Some(&0))
        .unwrap_or(0);
    let end = (at + random.usize(1..9)).min(input.len());
    let with_first_byte = |byte: u8| [&[byte], input.get(at + 1..end).unwrap_or_default()].concat();

    let replacement = match random.usize(..6) {
        0 => Vec::new(),
        1 => input[at..end].repeat(2),
        2 => vec![random.choice(SPECIAL_BYTES.iter().copied()).unwrap(); end - at],
        3 => with_first_byte(random.u8(..)),
        _ => with_first_byte(*random.choice(SPECIAL_BYTES).unwrap()),
    };
    input.splice(at..end, replacement);
}

#[test]
fn no_change_to_a_good_input_breaks_a_parser() {
    in_node(Init::None, |_| {
        for (name, target) in nacelle::fuzzing::TARGETS {
            let files =
                std::fs::read_dir(lab::shell::repository().join("fuzz/seeds").join(name)).unwrap();
            let mut seeds: Vec<_> = files
                .map(|file| std::fs::read(file.unwrap().path()).unwrap())
                .collect();
            seeds.sort();

            let mut random = Rng::with_seed(1);
            for _ in 0..INPUTS {
                let mut input = random.choice(&seeds).unwrap().clone();
                for _ in 0..random.usize(..5) {
                    mutate(&mut input, &mut random);
                }
                assert!(
                    std::panic::catch_unwind(|| target(&input)).is_ok(),
                    "{name}: {}",
                    input.escape_ascii()
                );
            }
        }
    });
}
