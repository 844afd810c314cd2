//! The samples of all rounds, as a Markdown table.

type Samples = Vec<(String, Vec<f64>)>;

pub fn run() {
    // In the order of first appearance. The first runtime is compared with each of the others.
    let mut runtimes: Vec<(String, Samples)> = Vec::new();
    for line in std::io::stdin().lines() {
        let round: serde_json::Value = serde_json::from_str(&line.unwrap()).unwrap();
        let rows = entry(&mut runtimes, round["runtime"].as_str().unwrap());
        for (work, samples) in serde_json::from_value::<Samples>(round["rows"].clone()).unwrap() {
            entry(rows, &work).extend(samples);
        }
    }
    let ((our_name, ours), others) = runtimes.split_first().expect("no round has finished");
    let titles: String = others.iter().map(|(name, _)| format!(" {name} | ratio |")).collect();
    println!("| work: median (p99) | {our_name} |{titles}\n|---|--:|{}", "--:|--:|".repeat(others.len()));
    for (row, (work, samples)) in ours.iter().enumerate() {
        let compare = |(_, theirs): &(String, Samples)| {
            format!(
                " {} | 1/{:.1} |",
                summary(&theirs[row].1),
                percentile(&theirs[row].1, 50) / percentile(samples, 50)
            )
        };
        println!("| {work} | {} |{}", summary(samples), others.iter().map(compare).collect::<String>());
    }
}

fn entry<'a, T: Default>(list: &'a mut Vec<(String, T)>, key: &str) -> &'a mut T {
    let index = list.iter().position(|(name, _)| name == key).unwrap_or_else(|| {
        list.push((key.into(), T::default()));
        list.len() - 1
    });
    &mut list[index].1
}

fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

fn summary(samples: &[f64]) -> String {
    let (median, p99) = (percentile(samples, 50), percentile(samples, 99));
    let digits = usize::from(median < 100.0);
    format!("{median:.digits$} ({p99:.digits$})")
}
