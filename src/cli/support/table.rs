//! Lays text out in aligned columns. Every cell is made printable here, since many come from pods
//! and images.

use unicode_width::UnicodeWidthStr;

use crate::support::text;

const BOLD: &str = "1";
const RED: &str = "31";
const GREEN: &str = "32";
const YELLOW: &str = "33";

/// The least number of spaces between two columns.
const GAP: usize = 2;

/// Rows of text. The default table has no titles.
#[derive(Default)]
pub struct Table {
    has_titles: bool,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// Returns a table whose first row is `titles`, which are separated by commas.
    pub fn titled(titles: &str) -> Self {
        Self {
            has_titles: true,
            rows: vec![titles.split(',').map(String::from).collect()],
        }
    }

    /// Adds a row. An empty cell is shown as a dash.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let mut row = Vec::new();
        for cell in cells {
            match cell.as_ref() {
                "" => row.push("-".into()),
                content => row.push(text::printable(content)),
            }
        }
        self.rows.push(row);
    }

    /// Adds a row of a name and a value, unless the value is empty.
    pub fn fact(&mut self, name: &str, value: impl AsRef<str>) {
        if !value.as_ref().is_empty() {
            self.row([name, value.as_ref()]);
        }
    }

    /// Returns the table's lines, in colour if standard output allows it.
    pub fn render(&self) -> String {
        let widths = self.column_widths();
        let is_colourful = super::is_colourful();

        let mut text = String::new();
        for (row_index, row) in self.rows.iter().enumerate() {
            for (column, cell) in row.iter().enumerate() {
                if is_colourful && let Some(style) = self.style(row_index, cell) {
                    text += &format!("\x1b[{style}m{cell}\x1b[0m");
                } else {
                    text += cell;
                }

                if column + 1 == row.len() {
                    text.push('\n');
                } else {
                    text += &" ".repeat(widths[column] - cell.width() + GAP);
                }
            }
        }
        text
    }

    fn column_widths(&self) -> Vec<usize> {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let mut widths = vec![0; columns];
        for row in &self.rows {
            for (column, cell) in row.iter().enumerate() {
                widths[column] = widths[column].max(cell.width());
            }
        }
        widths
    }

    /// Returns the terminal's code for a cell's style, unless the cell is plain.
    fn style(&self, row_index: usize, cell: &str) -> Option<&'static str> {
        if self.has_titles && row_index == 0 {
            return Some(BOLD);
        }
        match cell {
            "ready" | "running" | "ok" => Some(GREEN),
            "failed" => Some(RED),
            "warning" => Some(YELLOW),
            _ => None,
        }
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
