//! The full-screen display of `aliquot top`. It draws the lines of a [`Watch`], and handles the keys that scroll and
//! quit.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;

use super::terminal;
use super::watch::{INTERVAL, Watch};

/// Takes over the terminal until the user quits, and then restores it.
pub fn show(watch: &mut Watch) -> io::Result<()> {
    let must_redraw = terminal::give_back_at_any_end()?;
    // Dropping the terminal prints an error if it has gone, and printing to a terminal that has gone panics.
    let draw = |terminal| draw_until_quit(&mut ManuallyDrop::new(terminal), watch, must_redraw);
    let outcome = ratatui::try_init().and_then(draw);
    terminal::give_back();
    outcome
}

fn draw_until_quit(
    terminal: &mut DefaultTerminal,
    watch: &mut Watch,
    must_redraw: &AtomicBool,
) -> io::Result<()> {
    let (mut next_update, mut scroll, mut page_height) = (Instant::now() + INTERVAL, 0_usize, 0);
    loop {
        if must_redraw.swap(false, Relaxed) {
            terminal.resize(terminal.size()?.into())?;
        }
        terminal.draw(|frame| {
            let [top, body] =
                Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(frame.area());
            let lines = watch.lines(body.width.into());
            page_height = body.height.into();
            scroll = scroll.min(lines.len().saturating_sub(page_height));
            let keys = if lines.len() > page_height { " · q quits · ↑↓ scroll" } else { " · q quits" };
            let title = format!(": {}", watch.title());
            frame.render_widget(Line::from_iter(["aliquot top".bold(), title.into(), keys.dim()]), top);
            frame.render_widget(Paragraph::new(Vec::from_iter(lines.into_iter().skip(scroll))), body);
        })?;
        if event::poll(next_update.saturating_duration_since(Instant::now()))?
            && let Event::Key(KeyEvent { code, modifiers, .. }) = event::read()?
        {
            scroll = match code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Char('z') if modifiers.contains(KeyModifiers::CONTROL) => {
                    signal_hook::low_level::raise(signal_hook::consts::SIGTSTP)?;
                    scroll
                }
                KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => scroll + 1,
                KeyCode::PageUp => scroll.saturating_sub(page_height),
                KeyCode::PageDown | KeyCode::Char(' ') => scroll + page_height,
                KeyCode::Home => 0,
                KeyCode::End => usize::MAX,
                _ => scroll,
            };
        }
        if Instant::now() >= next_update {
            watch.update();
            next_update = Instant::now() + INTERVAL;
        }
    }
}
