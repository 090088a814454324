//! A status as lines of a given width. It knows no terminal.

use aliquot_share::Bytes;
use aliquot_share::status::{CardStatus, Status, TenantStatus};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use crate::output;

/// Below this, each tenant takes several lines.
const TABLE_FROM: usize = 78;
/// From this, there is room for peaks and totals.
const DETAIL_FROM: usize = 110;
const LONGEST_BAR: usize = 24;
const SHORTEST_BAR: usize = 5;
/// As in "999 MiB / 100.0 GiB" and "100% / 12.5%".
const MEMORY_TEXT: usize = 19;
const CORES_TEXT: usize = 12;

/// Percentages of the time between two statuses.
#[derive(Clone, Copy, Default)]
struct Rates {
    busy: Option<f64>,
    throttled: Option<f64>,
}

impl Rates {
    fn of(tenant: &TenantStatus, now: &Status, before: Option<&Status>) -> Option<Self> {
        let before = before?;
        let earlier = before.tenants.iter().find(|it| it.card == tenant.card && it.name == tenant.name)?;
        let seconds = now.unix_ms.checked_sub(before.unix_ms).filter(|&ms| ms > 0)? as f64 / 1000.0;
        // A counter that has fallen belongs to a new tenant of the same name.
        let percent =
            |now: f64, then: f64| (now >= then).then(|| (100.0 * (now - then) / seconds).min(100.0));
        Some(Self {
            busy: tenant.busy_seconds.zip(earlier.busy_seconds).and_then(|(now, then)| percent(now, then)),
            throttled: percent(tenant.throttled_seconds, earlier.throttled_seconds),
        })
    }
}

/// The widths of a table's columns.
struct Columns {
    name: usize,
    bar: usize,
    has_detail: bool,
}

impl Columns {
    fn fitting(width: usize, status: &Status) -> Option<Self> {
        let has_detail = width >= DETAIL_FROM;
        let fixed =
            1 + 2 + 1 + MEMORY_TEXT + 2 + 1 + CORES_TEXT + 10 + 8 + if has_detail { 10 + 9 } else { 0 };
        let left = width.checked_sub(fixed).filter(|_| width >= TABLE_FROM)?;
        let longest = status.tenants.iter().map(|tenant| Span::raw(&tenant.name).width()).max().unwrap_or(0);
        let name = longest.max("TENANT".len()).min(left - 2 * SHORTEST_BAR);
        Some(Self { name, bar: ((left - name) / 2).min(LONGEST_BAR), has_detail })
    }

    fn heading(&self) -> Line<'static> {
        let (name, memory, cores) = (self.name, self.bar + 1 + MEMORY_TEXT, self.bar + 1 + CORES_TEXT);
        let detail = if self.has_detail { format!("{:>10}{:>9}", "PEAK", "WAITED") } else { String::new() };
        format!(" {:name$}  {:memory$}  {:cores$} THROTTLED REFUSED{detail}", "TENANT", "MEMORY", "CORES")
            .dim()
            .into()
    }

    fn row(&self, tenant: &TenantStatus, card: &CardStatus, rates: Rates) -> Line<'static> {
        let mut line = Line::from(format!(" {}  ", fitted(&tenant.name, self.name)));
        line.extend(memory(tenant, card, self.bar));
        line.push_span("  ");
        line.extend(cores(tenant, rates, self.bar));
        line.push_span(alarming(format!("{:>10}", percent(rates.throttled)), rates.throttled >= Some(0.5)));
        line.push_span(alarming(format!("{:>8}", tenant.refused.min(9_999_999)), tenant.refused > 0));
        if self.has_detail {
            line.push_span(format!(
                "{:>10}{:>9}",
                output::size(tenant.memory_peak),
                output::span(tenant.throttled_seconds)
            ));
        }
        line
    }
}

/// `before` is an earlier status, for the rates.
pub fn lines(status: &Status, before: Option<&Status>, width: usize) -> Vec<Line<'static>> {
    let (columns, mut lines) = (Columns::fitting(width, status), Vec::new());
    for card in &status.cards {
        lines.extend(card_lines(card, width));
        let tenants = Vec::from_iter(status.tenants.iter().filter(|tenant| tenant.card == card.uuid));
        match &columns {
            _ if tenants.is_empty() => lines.push(" no tenants".dim().into()),
            Some(columns) => lines.push(columns.heading()),
            None => {}
        }
        for tenant in tenants {
            let rates = Rates::of(tenant, status, before).unwrap_or_default();
            match &columns {
                Some(columns) => lines.push(columns.row(tenant, card, rates)),
                None => lines.extend(stacked(tenant, card, rates, width)),
            }
            if !tenant.is_enforced {
                lines.push("   its limit is NOT IN FORCE".red().bold().into());
            }
        }
        lines.push(Line::default());
    }
    match lines.pop() {
        Some(_) => lines,
        None => vec!["no card answers".into()],
    }
}

fn card_lines(card: &CardStatus, width: usize) -> Vec<Line<'static>> {
    let title = format!("Card {}: {}", card.index, card.model);
    let figures = [
        Some(fitted(&title, Span::raw(&title).width().min(width)).bold().cyan()),
        Some(format!("{} / {} used", output::size(card.used), output::size(card.total)).into()),
        Some(format!("{} and {:.0} cores allotted", output::size(card.allotted), card.allotted_cores).into()),
        card.utilisation.map(|percent| format!("{percent}% busy").into()),
        card.temperature.map(|celsius| format!("{celsius} °C").into()),
        card.power_watts.map(|watts| format!("{watts:.0} W").into()),
    ];
    let mut lines = Vec::<Line>::new();
    for figure in figures.into_iter().flatten() {
        match lines.last_mut() {
            Some(line) if line.width() + 3 + figure.width() <= width => line.extend([" · ".dim(), figure]),
            _ => lines.push(figure.into()),
        }
    }
    lines
}

fn stacked(tenant: &TenantStatus, card: &CardStatus, rates: Rates, width: usize) -> [Line<'static>; 4] {
    let bar = width.saturating_sub(10 + 1 + MEMORY_TEXT).min(LONGEST_BAR);
    let labelled = |label: &'static str, rest: [Span<'static>; 3]| {
        Line::from_iter([label.dim()].into_iter().chain(rest))
    };
    let throttled = alarming(format!("{} throttled", percent(rates.throttled)), rates.throttled >= Some(0.5));
    [
        format!(" {}", fitted(&tenant.name, width.saturating_sub(1))).bold().into(),
        labelled("   memory ", memory(tenant, card, bar)),
        labelled("   cores  ", cores(tenant, rates, bar)),
        labelled(
            "   ",
            [throttled, ", ".into(), alarming(format!("{} refused", tenant.refused), tenant.refused > 0)],
        ),
    ]
}

fn memory(tenant: &TenantStatus, card: &CardStatus, width: usize) -> [Span<'static>; 3] {
    let (used, Bytes(whole)) = (tenant.memory_used, tenant.memory_limit.unwrap_or(card.total));
    let text = format!("{} / {}", output::size(used), tenant.memory_limit.map_or("all".into(), output::size));
    let part = used.0 as f64 / whole.max(1) as f64;
    bar(part, part > 1.0, width, format!(" {text:MEMORY_TEXT$}"))
}

fn cores(tenant: &TenantStatus, rates: Rates, width: usize) -> [Span<'static>; 3] {
    let text = format!(
        "{} / {}",
        percent(rates.busy),
        tenant.cores_limit.map_or("all".into(), |it| format!("{it}%"))
    );
    bar(
        rates.busy.unwrap_or(0.0) / tenant.cores_limit.unwrap_or(100.0),
        false,
        width,
        format!(" {text:CORES_TEXT$}"),
    )
}

fn bar(part: f64, is_over: bool, width: usize, text: String) -> [Span<'static>; 3] {
    let filled = ((part * width as f64).round() as usize).max((part > 0.0).into()).min(width);
    let colour = match part {
        _ if is_over => Color::Red,
        0.9.. => Color::Yellow,
        _ => Color::Green,
    };
    ["█".repeat(filled).fg(colour), "░".repeat(width - filled).dim(), text.into()]
}

fn percent(percent: Option<f64>) -> String {
    percent.map_or("-".into(), |percent| format!("{percent:.0}%"))
}

fn alarming(text: String, is_alarming: bool) -> Span<'static> {
    if is_alarming { text.yellow() } else { text.into() }
}

/// Exactly `width` cells. The end of a name is kept, since that is where a pod's containers differ.
fn fitted(text: &str, width: usize) -> String {
    let (text, cells) = (output::harmless(text), |text: &str| Span::raw(text).width());
    let end =
        || text.char_indices().map(|(at, _)| &text[at..]).find(|end| cells(end) < width).unwrap_or_default();
    let text = if cells(&text) <= width { text.clone() } else { format!("…{}", end()) };
    format!("{text}{}", " ".repeat(width.saturating_sub(cells(&text))))
}

#[cfg(test)]
mod tests {
    use aliquot_share::Uuid;

    use super::*;

    fn status(name: &str, seconds: u64) -> Status {
        let card = CardStatus {
            uuid: Uuid(1),
            index: 0,
            model: "Simulated A100 80GB".into(),
            total: Bytes(80 << 30),
            used: Bytes(2 << 30),
            allotted: Bytes(4 << 30),
            allotted_cores: 12.5,
            utilisation: Some(10),
            temperature: None,
            power_watts: Some(61.2),
        };
        let tenant = TenantStatus {
            name: name.into(),
            card: Uuid(1),
            memory_limit: Some(Bytes(4 << 30)),
            memory_used: Bytes(2 << 30),
            memory_peak: Bytes(3 << 30),
            cores_limit: Some(12.5),
            refused: 7,
            busy_seconds: Some(0.1 * seconds as f64),
            throttled_seconds: 0.45 * seconds as f64,
            is_enforced: false,
        };
        Status { version: 1, unix_ms: 1000 * seconds, cards: vec![card], tenants: vec![tenant] }
    }

    #[test]
    fn every_width_holds_every_figure_and_no_escape_code() {
        let name = "機械学習/a-very-long-name-of-a-pod-7d9f8b6c5-x2x9z/\u{1b}[2Jserver";
        for width in 0..200 {
            let lines = lines(&status(name, 12), Some(&status(name, 10)), width);
            let text = Vec::from_iter(lines.iter().map(Line::to_string)).join("\n");
            assert!(!text.contains('\u{1b}'));
            let has_all = ["2.0 GiB / 4.0 GiB", "10% / 12.5%", "45%", "server", "NOT IN FORCE"]
                .map(|it| text.contains(it));
            assert!(
                width < 32 || has_all == [true; 5] && lines.iter().all(|it| it.width() <= width),
                "{width}:\n{text}"
            );
        }
    }

    #[test]
    fn a_rate_needs_an_earlier_figure_of_the_same_tenant() {
        let now = status("web", 10);
        let restarted = Status { unix_ms: 9000, ..status("web", 500) };
        for before in [None, Some(&now), Some(&status("other", 9)), Some(&restarted)] {
            assert!(
                Rates::of(&now.tenants[0], &now, before).is_none_or(|it| it.busy.or(it.throttled).is_none())
            );
        }
    }
}
