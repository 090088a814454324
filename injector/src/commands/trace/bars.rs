//! Draws a process's figures over time as bar charts of block characters, for the terminal.

use super::figures::Process;

/// With this many bars and their labels, a chart fits in 80 columns.
const COLUMNS: usize = 60;
const ROWS: usize = 3;
const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Returns the lines of three charts above one time axis: card time charged, the card's utilisation, and waiting.
pub fn lines(process: &Process) -> Vec<String> {
    let curves = process.curves(COLUMNS);
    let mut lines = Vec::new();
    for (name, curve) in
        [("charged", curves.charged), ("card busy", curves.utilisation), ("waiting", curves.waiting)]
    {
        for row in (0..ROWS).rev() {
            let (name, scale) = match row {
                0 => ("", "0"),
                _ if row == ROWS - 1 => (name, "100%"),
                _ => ("", ""),
            };
            let bars = (0..COLUMNS).map(|column| block(curve[column * curve.len() / COLUMNS], row));
            lines.push(format!("{name:10}{scale:>4} │{}", String::from_iter(bars)).trim_end().into());
        }
    }
    let end = format!("{:.1} s", process.seconds);
    lines.push(format!("{:15}└{}", "", "─".repeat(COLUMNS)));
    lines.push(format!("{:16}0{end:>width$}", "", width = COLUMNS - 1));
    lines
}

/// Returns the character that a bar of this height has in one row. Row 0 is at the bottom.
fn block(percent: Option<f64>, row: usize) -> char {
    let levels = BLOCKS.len() - 1;
    let height = (percent.unwrap_or(0.0) / 100.0 * (ROWS * levels) as f64).round() as usize;
    BLOCKS[height.saturating_sub(row * levels).min(levels)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::trace::fixtures::*;

    #[test]
    fn a_bar_is_as_high_as_its_percentage() {
        let lines = lines(&only_process(&steady(|snapshot| snapshot.load.utilisation = Some(50))));
        let column = String::from_iter(lines[..9].iter().map(|line| line.chars().nth(40).unwrap_or(' ')));
        assert_eq!(column, ["  ▇", " ▄█", "▁██"].concat());
    }
}
