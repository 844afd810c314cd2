//! Gathers the samples of all rounds, and prints them as a Markdown table.

use std::path::Path;

use super::{Column, Rows, chart};

/// A ratio below this is written as a fraction, such as `1/2.4`.
const SMALLEST_DECIMAL_RATIO: f64 = 0.7;

/// Reads the rounds from standard input, and prints a table that compares the first column with
/// each of the others. Also draws a chart, if it is given a file for that.
pub fn run(chart_file: Option<&Path>) {
    let columns = read_columns();
    print_table(&columns);
    if let Some(file) = chart_file {
        lab::shell::write(file, chart::draw(&columns));
    }
}

/// Merges the samples of all rounds. Columns and rows keep the order in which they first appear.
fn read_columns() -> Vec<Column> {
    let mut columns: Vec<Column> = Vec::new();
    for line in std::io::stdin().lines() {
        let round: serde_json::Value = line.unwrap().parse().unwrap();
        let rows = find_or_add(&mut columns, round["column"].as_str().unwrap());
        for (name, samples) in serde_json::from_value::<Rows>(round["rows"].clone()).unwrap() {
            find_or_add(rows, &name).extend(samples);
        }
    }
    columns
}

/// Returns the value that has this key in `list`, after adding an empty one if there is none.
fn find_or_add<'a, T: Default>(list: &'a mut Vec<(String, T)>, key: &str) -> &'a mut T {
    let index = match list.iter().position(|(name, _)| name == key) {
        Some(index) => index,
        None => {
            list.push((key.into(), T::default()));
            list.len() - 1
        }
    };
    &mut list[index].1
}

fn print_table(columns: &[Column]) {
    let (first, others) = columns.split_first().expect("no round has finished");
    let (first_name, first_rows) = first;

    print!("| median (p99) | {first_name} |");
    for (name, _) in others {
        print!(" {name} | ratio |");
    }
    println!("\n|---|--:|{}", "--:|--:|".repeat(others.len()));

    for (index, (name, samples)) in first_rows.iter().enumerate() {
        print!("| {name} | {} |", summary(samples));
        for (_, other_rows) in others {
            let (_, other_samples) = &other_rows[index];
            let ratio = ratio_cell(name, median(samples) / median(other_samples));
            print!(" {} | {ratio} |", summary(other_samples));
        }
        println!();
    }
}

fn ratio_cell(row_name: &str, ratio: f64) -> String {
    if is_remark(row_name) || !ratio.is_finite() {
        String::new()
    } else if ratio < SMALLEST_DECIMAL_RATIO {
        format!("1/{:.1}", 1.0 / ratio)
    } else {
        format!("{ratio:.2}")
    }
}

/// Returns whether a row is only for information. Such a row gets no ratio, and is not in the
/// chart.
pub fn is_remark(row_name: &str) -> bool {
    row_name.starts_with('-')
}

fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// Returns the middle sample, or the lower of the two in the middle.
pub fn median(samples: &[f64]) -> f64 {
    percentile(samples, 50)
}

/// Formats a value with one decimal if it is below 100, and otherwise with none.
pub fn rounded(value: f64) -> String {
    if value < 100.0 {
        format!("{value:.1}")
    } else {
        format!("{value:.0}")
    }
}

/// Formats the median, and also the 99th percentile if there is more than one sample.
fn summary(samples: &[f64]) -> String {
    let mut text = rounded(median(samples));
    if samples.len() > 1 {
        text += &format!(" ({})", rounded(percentile(samples, 99)));
    }
    text
}
