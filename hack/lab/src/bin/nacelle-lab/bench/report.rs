//! The samples of all rounds, as a Markdown table.

use std::path::Path;

use super::{Rows, chart};

/// The first column is compared with each of the others. A row that begins with a dash is a remark, and is not.
pub fn run(chart_file: Option<&Path>) {
    // In the order of first appearance.
    let mut columns: Vec<(String, Rows)> = Vec::new();
    for line in std::io::stdin().lines() {
        let round: serde_json::Value = line.unwrap().parse().unwrap();
        let rows = entry(&mut columns, round["column"].as_str().unwrap());
        for (work, samples) in serde_json::from_value::<Rows>(round["rows"].clone()).unwrap() {
            entry(rows, &work).extend(samples);
        }
    }
    let ((our_name, ours), others) = columns.split_first().expect("no round has finished");
    let titles: String = others
        .iter()
        .map(|(name, _)| format!(" {name} | ratio |"))
        .collect();
    println!(
        "| median (p99) | {our_name} |{titles}\n|---|--:|{}",
        "--:|--:|".repeat(others.len())
    );
    for (row, (work, samples)) in ours.iter().enumerate() {
        let compare = |(_, theirs): &(String, Rows)| {
            let ratio = match median(samples) / median(&theirs[row].1) {
                ratio if work.starts_with('-') || !ratio.is_finite() => String::new(),
                ratio if ratio < 0.7 => format!("1/{:.1}", 1.0 / ratio),
                ratio => format!("{ratio:.2}"),
            };
            format!(" {} | {ratio} |", summary(&theirs[row].1))
        };
        println!(
            "| {work} | {} |{}",
            summary(samples),
            others.iter().map(compare).collect::<String>()
        );
    }
    chart_file
        .into_iter()
        .for_each(|file| lab::shell::write(file, chart::draw(&columns)));
}

fn entry<'a, T: Default>(list: &'a mut Vec<(String, T)>, key: &str) -> &'a mut T {
    let index = list
        .iter()
        .position(|(name, _)| name == key)
        .unwrap_or_else(|| {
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

pub fn median(samples: &[f64]) -> f64 {
    percentile(samples, 50)
}

pub fn rounded(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0))
}

fn summary(samples: &[f64]) -> String {
    let p99 = if samples.len() > 1 {
        format!(" ({})", rounded(percentile(samples, 99)))
    } else {
        String::new()
    };
    rounded(median(samples)) + &p99
}
