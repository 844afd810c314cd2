//! Aligned columns. Every cell is made printable here, since many come from pods and images.

use unicode_width::UnicodeWidthStr;

use crate::support::text;

const BOLD: &str = "1";
const COLOURS: [(&str, &str); 5] = [
    ("ready", "32"),
    ("running", "32"),
    ("ok", "32"),
    ("failed", "31"),
    ("warning", "33"),
];

#[derive(Default)]
pub struct Table {
    has_titles: bool,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// The titles are separated by commas.
    pub fn titled(titles: &str) -> Self {
        Self {
            has_titles: true,
            rows: vec![titles.split(',').map(String::from).collect()],
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let cell = |text: &str| {
            if text.is_empty() {
                "-".into()
            } else {
                text::printable(text)
            }
        };
        self.rows
            .push(cells.into_iter().map(|text| cell(text.as_ref())).collect());
    }

    /// For a table of facts, which leaves out those that are empty.
    pub fn fact(&mut self, name: &str, value: impl AsRef<str>) {
        if !value.as_ref().is_empty() {
            self.row([name, value.as_ref()]);
        }
    }

    pub fn render(&self) -> String {
        let width = |column| {
            self.rows
                .iter()
                .filter_map(|row| row.get(column))
                .map(|cell: &String| cell.width())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.rows.iter().map(Vec::len).max().unwrap_or(0))
            .map(width)
            .collect();
        let (mut text, is_colourful) = (String::new(), super::is_colourful());
        for (number, row) in self.rows.iter().enumerate() {
            for (column, cell) in row.iter().enumerate() {
                let colour = COLOURS
                    .iter()
                    .find(|(word, _)| word == cell)
                    .map(|(_, colour)| *colour);
                match if self.has_titles && number == 0 {
                    Some(BOLD)
                } else {
                    colour
                }
                .filter(|_| is_colourful)
                {
                    Some(style) => text += &format!("\x1b[{style}m{cell}\x1b[0m"),
                    None => text += cell,
                }
                text += &if column + 1 == row.len() {
                    "\n".into()
                } else {
                    " ".repeat(widths[column] - cell.width() + 2)
                };
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_and_hostile_text_keeps_the_columns() {
        let mut table = Table::default();
        table.row(["日本", "a"]);
        table.row(["\u{7}", ""]);
        assert_eq!(table.render(), "日本   a\n\\u{7}  -\n");
    }
}
