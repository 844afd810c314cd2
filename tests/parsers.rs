//! What `hack/fuzz` does, for a few seconds and from a fixed seed.

use fastrand::Rng;
use lab::{Init, in_node};

const INPUTS: usize = 3000;
const TELLING_BYTES: &[u8] = b"\0\x01\x7f\x80\xff01257./:@\n";

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    // Most of a tar header is padding.
    let at = (0..20)
        .map(|_| random.usize(..=input.len()))
        .find(|at| input.get(*at) != Some(&0))
        .unwrap_or(0);
    let end = (at + random.usize(1..9)).min(input.len());
    let replacement = match random.usize(..6) {
        0 => Vec::new(),
        1 => input[at..end].repeat(2),
        2 => vec![random.choice(TELLING_BYTES.iter().copied()).unwrap(); end - at],
        3 => [&[random.u8(..)], input.get(at + 1..end).unwrap_or_default()].concat(),
        _ => [
            &[*random.choice(TELLING_BYTES).unwrap()],
            input.get(at + 1..end).unwrap_or_default(),
        ]
        .concat(),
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
                (0..random.usize(..5)).for_each(|_| mutate(&mut input, &mut random));
                assert!(
                    std::panic::catch_unwind(|| target(&input)).is_ok(),
                    "{name}: {}",
                    input.escape_ascii()
                );
            }
        }
    });
}
