//! `aliquot top`: cards and their tenants, live.

mod picture;
mod source;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use aliquot_share::status::Status;
use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use source::Source;

use crate::output;

const INTERVAL: Duration = Duration::from_secs(1);
/// Wide enough that no name is cut short.
const WIDTH_IN_A_PIPE: usize = 400;

#[derive(clap::Args)]
pub struct Options {
    /// Watch for a second, print what was seen, and exit. This is the default in a pipe
    #[arg(long)]
    once: bool,

    /// Print one status as JSON, and exit
    #[arg(long)]
    json: bool,

    /// Show the status that a node's agent writes to FILE
    #[arg(long, value_name = "FILE", conflicts_with = "simulate")]
    status: Option<PathBuf>,

    /// Show the simulated card of `aliquot run --simulate`, or the simulated machine in DIR
    #[arg(long, value_name = "DIR")]
    simulate: Option<Option<PathBuf>>,
}

/// The latest two statuses that differ in time.
struct Watch {
    source: Source,
    now: Status,
    before: Option<Status>,
    failure: Option<String>,
}

impl Watch {
    fn update(&mut self) {
        match self.source.read() {
            Ok(status) if status.unix_ms == self.now.unix_ms => self.failure = None,
            Ok(status) => {
                (self.before, self.failure) = (Some(std::mem::replace(&mut self.now, status)), None)
            }
            Err(error) => self.failure = Some(output::harmless(&format!("{error:#}"))),
        }
    }

    fn lines(&self, width: usize) -> Vec<Line<'static>> {
        let age_ms = source::unix_ms().saturating_sub(self.now.unix_ms);
        let stale = (age_ms > source::STALE_AFTER_MS)
            .then(|| format!("These figures are {} old", output::span(age_ms as f64 / 1e3)));
        let warnings =
            stale.into_iter().chain(self.failure.clone()).map(|warning| warning.red().bold().into());
        warnings.chain(picture::lines(&self.now, self.before.as_ref(), width)).collect()
    }
}

pub fn run(options: Options) -> Result<()> {
    let source = match (options.status, options.simulate) {
        (Some(file), _) => Source::File(file),
        (_, Some(dir)) => Source::simulated(dir)?,
        _ => Source::choose()?,
    };
    let mut watch = Watch { now: source.read()?, source, before: None, failure: None };
    if options.json {
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&watch.now)?)?);
    }
    if options.once || !io::stdout().is_terminal() || !io::stdin().is_terminal() {
        return print_once(watch);
    }
    let outcome = ratatui::try_init().and_then(|mut terminal| show(&mut terminal, &mut watch));
    ratatui::restore();
    outcome.context("cannot use the terminal; try --once")
}

fn print_once(mut watch: Watch) -> Result<()> {
    // An agent's next status may be a little more than a second away.
    for wait in [INTERVAL, INTERVAL / 2] {
        if watch.before.is_none() {
            std::thread::sleep(wait);
            watch.update();
        }
    }
    let columns =
        ratatui::crossterm::terminal::size().ok().filter(|size| size.0 > 0 && io::stdout().is_terminal());
    for line in watch.lines(columns.map_or(WIDTH_IN_A_PIPE, |(width, _)| width.into())) {
        writeln!(io::stdout(), "{}", line.to_string().trim_end())?;
    }
    Ok(())
}

fn show(terminal: &mut DefaultTerminal, watch: &mut Watch) -> io::Result<()> {
    let (mut due, mut scroll, mut page) = (Instant::now() + INTERVAL, 0_usize, 0);
    loop {
        terminal.draw(|frame| {
            let [top, body] =
                Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(frame.area());
            let lines = watch.lines(body.width.into());
            page = body.height.into();
            scroll = scroll.min(lines.len().saturating_sub(page));
            let keys = if lines.len() > page { " · q quits · ↑↓ scroll" } else { " · q quits" };
            let title = format!(": {}", output::harmless(&watch.source.title()));
            frame.render_widget(Line::from_iter(["aliquot top".bold(), title.into(), keys.dim()]), top);
            frame.render_widget(Paragraph::new(Vec::from_iter(lines.into_iter().skip(scroll))), body);
        })?;
        if event::poll(due.saturating_duration_since(Instant::now()))?
            && let Event::Key(KeyEvent { code, modifiers, .. }) = event::read()?
        {
            scroll = match code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => scroll + 1,
                KeyCode::PageUp => scroll.saturating_sub(page),
                KeyCode::PageDown | KeyCode::Char(' ') => scroll + page,
                KeyCode::Home => 0,
                KeyCode::End => usize::MAX,
                _ => scroll,
            };
        }
        if Instant::now() >= due {
            watch.update();
            due = Instant::now() + INTERVAL;
        }
    }
}
