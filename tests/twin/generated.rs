//! Compares the runtimes on random cases. `hack/twin` can run more of them, from any seed.

use lab::twin::generated::check_seeds;

/// Returns the number in an environment variable, or `default` if the variable is not set.
fn setting(variable: &str, default: u64) -> u64 {
    match std::env::var(variable) {
        Ok(text) => text.parse().unwrap(),
        Err(_) => default,
    }
}

#[test]
fn random_cases_show_no_unlisted_difference() {
    let first = setting("NACELLE_TWIN_SEED", 0);
    check_seeds(first..first + setting("NACELLE_TWIN_CASES", 60));
}
