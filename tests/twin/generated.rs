//! Random cases. `hack/twin` runs many, from any seed.

use lab::twin::generated::check_seeds;

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn random_cases_show_no_unlisted_difference() {
    let first = setting("NACELLE_TWIN_SEED", 0);
    check_seeds(first..first + setting("NACELLE_TWIN_CASES", 60));
}
