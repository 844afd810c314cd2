//! Draws the medians as a bar chart in SVG. Each row has a scale of its own.

use super::Column;
use super::report::{is_remark, median, rounded};

/// The colour of each column's bars.
const COLOURS: [&str; 3] = ["#0b6bcb", "#b9bec6", "#7d8590"];
/// The x coordinate at which the bars begin. The rows' names are to the left of it.
const BARS_X: f64 = 290.0;
/// The x coordinate of each column's entry in the legend.
const LEGEND_X: [f64; 3] = [BARS_X, BARS_X + 100.0, BARS_X + 240.0];
const FIRST_ROW_Y: f64 = 38.0;
const LONGEST_BAR: f64 = 430.0;
/// The height of a bar, including a gap of one pixel below it.
const BAR_HEIGHT: f64 = 11.0;
const GAP_BETWEEN_ROWS: f64 = 9.0;

/// Returns the chart as an SVG document.
pub fn draw(columns: &[Column]) -> String {
    let mut body = legend(columns);
    let mut y = FIRST_ROW_Y;
    let (_, first_rows) = &columns[0];
    for (index, (name, _)) in first_rows.iter().enumerate() {
        if is_remark(name) {
            continue;
        }
        let medians: Vec<_> = columns
            .iter()
            .map(|(_, rows)| median(&rows[index].1))
            .collect();
        let largest = medians.iter().copied().fold(0.0, f64::max);

        body += &text(BARS_X - 10.0, y + 20.0, "text-anchor='end'", name);
        for (value, colour) in medians.into_iter().zip(COLOURS) {
            let width = LONGEST_BAR * value / largest;
            body += &bar(BARS_X, y, width, colour);
            body += &text(
                BARS_X + width + 5.0,
                y + 9.0,
                "font-size='10'",
                &rounded(value),
            );
            y += BAR_HEIGHT;
        }
        y += GAP_BETWEEN_ROWS;
    }

    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='780' height='{y}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         {body}</svg>\n"
    )
}

fn legend(columns: &[Column]) -> String {
    let style = "text-anchor='end' font-weight='bold'";
    let mut svg = text(BARS_X - 10.0, 21.0, style, "medians; shorter is better");
    for (index, (name, _)) in columns.iter().take(COLOURS.len()).enumerate() {
        let x = LEGEND_X[index];
        svg += &bar(x, 12.0, BAR_HEIGHT, COLOURS[index]);
        svg += &text(x + 16.0, 21.0, "", name);
    }
    svg
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' {style}>{words}</text>\n")
}

fn bar(x: f64, y: f64, width: f64, colour: &str) -> String {
    let height = BAR_HEIGHT - 1.0;
    format!("<rect x='{x:.0}' y='{y:.0}' width='{width:.0}' height='{height}' fill='{colour}'/>\n")
}
