//! The pieces from which `table` builds a tenant's row: coloured gauges, highlighted figures and shortened names.

use aliquot_share::status::{CardStatus, TenantStatus};
use ratatui::style::{Color, Stylize};
use ratatui::text::Span;

use super::rates::Rates;
use crate::output;

/// This is the width of the text after a memory bar, which fits " 999 MiB / 100.0 GiB".
pub const MEMORY_TEXT_WIDTH: usize = 20;
/// This is the width of the text after a cores bar, which fits " 100% / 12.5%".
pub const CORES_TEXT_WIDTH: usize = 13;

/// Holds the filled part of a bar, its empty part, and the figures after it.
pub type Gauge = [Span<'static>; 3];

/// Returns a gauge of the tenant's memory against its cap, or against the card if it has no cap.
pub fn memory_gauge(tenant: &TenantStatus, card: &CardStatus, bar_width: usize) -> Gauge {
    let limit = tenant.memory_limit.map_or("all".into(), output::size);
    let text = format!(" {} / {limit}", output::size(tenant.memory_used));
    let whole = tenant.memory_limit.unwrap_or(card.total).0;
    let fraction = if whole == 0 { 0.0 } else { tenant.memory_used.0 as f64 / whole as f64 };
    let colour = if fraction > 1.0 { Color::Red } else { colour_of(fraction) };
    gauge(fraction, colour, bar_width, format!("{text:MEMORY_TEXT_WIDTH$}"))
}

/// Returns a gauge of the tenant's card time against its share. It is never red, because a tenant may rightly be
/// over its share for a second, or during a burst. A tilde marks an estimate.
pub fn cores_gauge(tenant: &TenantStatus, rates: Rates, bar_width: usize) -> Gauge {
    let limit = tenant.cores_limit.map_or("all".into(), |limit| format!("{limit}%"));
    let tilde = if rates.is_busy_estimated { "~" } else { "" };
    let text = format!(" {tilde}{} / {limit}", percent(rates.busy));
    let fraction = rates.busy.unwrap_or(0.0) / tenant.cores_limit.unwrap_or(100.0);
    gauge(fraction, colour_of(fraction), bar_width, format!("{text:CORES_TEXT_WIDTH$}"))
}

fn colour_of(fraction: f64) -> Color {
    if fraction >= 0.9 { Color::Yellow } else { Color::Green }
}

fn gauge(fraction: f64, colour: Color, bar_width: usize, text: String) -> Gauge {
    // Any use at all fills at least one cell.
    let filled = ((fraction * bar_width as f64).round() as usize).max((fraction > 0.0).into()).min(bar_width);
    ["█".repeat(filled).fg(colour), "░".repeat(bar_width - filled).dim(), text.into()]
}

/// Formats a whole percentage, or a dash if it is unknown.
pub fn percent(percent: Option<f64>) -> String {
    percent.map_or("-".into(), |percent| format!("{percent:.0}%"))
}

/// Colours `text` as a warning if `condition` holds.
pub fn highlight_if(condition: bool, text: String) -> Span<'static> {
    if condition { text.yellow() } else { text.into() }
}

/// Returns the number of terminal cells that `text` takes.
pub fn width_of(text: &str) -> usize {
    Span::raw(text).width()
}

/// Pads or shortens untrusted text to exactly `width` cells. It keeps the end of the text, because that is where the
/// names of a pod's containers differ.
pub fn fit(text: &str, width: usize) -> String {
    let mut text = output::printable(text);
    if width_of(&text) > width {
        let mut endings = text.char_indices().map(|(start, _)| &text[start..]);
        text = format!("…{}", endings.find(|ending| width_of(ending) < width).unwrap_or_default());
    }
    format!("{text}{}", " ".repeat(width.saturating_sub(width_of(&text))))
}
