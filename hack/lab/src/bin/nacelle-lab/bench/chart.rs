//! The medians as bars, each row to its own scale.

use super::Rows;
use super::report::{median, rounded};

const COLOURS: [&str; 3] = ["#0b6bcb", "#b9bec6", "#7d8590"];
const LEFT: f64 = 290.0;
const LONGEST: f64 = 430.0;
const BAR: f64 = 11.0;

pub fn draw(columns: &[(String, Rows)]) -> String {
    let text = |x: f64, y: f64, style: &str, words: &str| {
        format!("<text x='{x:.0}' y='{y:.0}' {style}>{words}</text>\n")
    };
    let bar = |x: f64, y: f64, width: f64, colour: &str| {
        format!(
            "<rect x='{x:.0}' y='{y:.0}' width='{width:.0}' height='{}' fill='{colour}'/>\n",
            BAR - 1.0
        )
    };
    let (mut body, mut y) = (
        text(
            LEFT - 10.0,
            21.0,
            "text-anchor='end' font-weight='bold'",
            "medians; shorter is better",
        ),
        38.0,
    );
    for (((name, _), colour), x) in
        columns
            .iter()
            .zip(COLOURS)
            .zip([LEFT, LEFT + 100.0, LEFT + 240.0])
    {
        body += &(bar(x, 12.0, BAR, colour) + &text(x + 16.0, 21.0, "", name));
    }
    for (row, (work, _)) in columns[0]
        .1
        .iter()
        .enumerate()
        .filter(|(_, (work, _))| !work.starts_with('-'))
    {
        let medians: Vec<_> = columns
            .iter()
            .map(|(_, rows)| median(&rows[row].1))
            .collect();
        body += &text(LEFT - 10.0, y + 20.0, "text-anchor='end'", work);
        for (value, colour) in medians.iter().zip(COLOURS) {
            let width = LONGEST * value / medians.iter().copied().fold(0.0, f64::max);
            body += &(bar(LEFT, y, width, colour)
                + &text(
                    LEFT + width + 5.0,
                    y + 9.0,
                    "font-size='10'",
                    &rounded(*value),
                ));
            y += BAR;
        }
        y += 9.0;
    }
    let frame = format!(
        "xmlns='http://www.w3.org/2000/svg' width='780' height='{y}' font-family='sans-serif' font-size='12'"
    );
    format!("<svg {frame}>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n")
}
