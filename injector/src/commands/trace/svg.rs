//! Draws the figures over time as an SVG picture, with one panel for each process.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::figures::Process;

const WIDTH: u32 = 1000;
const PANEL_HEIGHT: u32 = 260;
const LEGEND_HEIGHT: u32 = 36;
const MAX_PANELS: usize = 16;
const MAX_STEPS: usize = 300;
const FONT: &str = "sans-serif";
/// These are the names and colours of the curves. The colours are from Okabe and Ito's palette, which colour-blind
/// readers can tell apart.
const CURVES: [(&str, RGBColor); 4] = [
    ("share asked for", BLACK),
    ("card busy, by NVML", RGBColor(0, 158, 115)),
    ("waiting", RGBColor(230, 159, 0)),
    ("share charged", RGBColor(0, 114, 178)),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Returns the picture. If there are too many processes, it shows those that cover the most time.
pub fn draw(processes: &[Process]) -> Result<String> {
    let mut shown = Vec::from_iter(processes.iter().enumerate());
    shown.sort_by(|(_, one), (_, other)| other.covered_seconds.total_cmp(&one.covered_seconds));
    shown.truncate(MAX_PANELS);
    shown.sort_by_key(|&(place, _)| place);

    let mut svg = String::new();
    {
        let size = (WIDTH, LEGEND_HEIGHT + PANEL_HEIGHT * shown.len() as u32);
        let picture = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        picture.fill(&WHITE)?;
        let (top, rest) = picture.split_vertically(LEGEND_HEIGHT);
        draw_legend(&top, processes.len())?;
        for (area, (_, process)) in rest.split_evenly((shown.len(), 1)).iter().zip(shown) {
            draw_panel(area, process)?;
        }
        picture.present()?;
    }
    Ok(svg)
}

fn draw_legend(area: &Area, processes: usize) -> Result<()> {
    let mut left = 60;
    for (name, colour) in CURVES {
        area.draw(&Rectangle::new([(left, 18), (left + 20, 22)], colour.filled()))?;
        area.draw(&Text::new(name, (left + 26, 14), (FONT, 16)))?;
        left += 175;
    }
    if processes > MAX_PANELS {
        area.draw(&Text::new(format!("The {MAX_PANELS} longest of {processes}"), (left, 14), (FONT, 16)))?;
    }
    Ok(())
}

fn draw_panel(area: &Area, process: &Process) -> Result<()> {
    // The axis needs a length even if the process has only one event.
    let seconds = process.seconds.max(0.1);
    let mut chart = ChartBuilder::on(area)
        .caption(process.title(), (FONT, 17))
        .margin(10)
        .margin_right(25)
        .x_label_area_size(38)
        .y_label_area_size(50)
        .build_cartesian_2d(0.0..seconds, 0.0..100.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(RGBColor(225, 225, 225))
        .label_style((FONT, 15))
        .y_labels(6)
        .y_label_formatter(&|percent| format!("{percent:.0}%"))
        .x_desc("seconds")
        .draw()?;

    let curves = process.curves(MAX_STEPS);
    let curves = [curves.asked, curves.utilisation, curves.waiting, curves.charged];
    for (curve, (_, colour)) in curves.iter().zip(CURVES) {
        let at = |step: usize| seconds * step as f64 / curve.len() as f64;
        let steps = Vec::from_iter(curve.iter().enumerate());
        // Steps with no figure leave a gap in the line.
        for run in steps.split(|(_, percent)| percent.is_none()).filter(|run| !run.is_empty()) {
            let ends = run.iter().flat_map(|&(step, percent)| {
                [at(step), at(step + 1)].map(|at| (at, percent.unwrap_or_default()))
            });
            chart.draw_series(LineSeries::new(ends, colour.stroke_width(2)))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::trace::fixtures::*;

    #[test]
    fn of_many_processes_the_longest_are_drawn() {
        let brief = (100..130).map(|pid| limits(0, None).replace(":7,", &format!(":{pid},")));
        let longest = steady(|_| {}).replace(r#""pid":7,"#, r#""pid":999,"#);
        let svg = draw(&summarise(&(String::from_iter(brief) + &longest)).processes).unwrap();
        assert_eq!(svg.matches("Process ").count(), MAX_PANELS);
        assert!(svg.contains("Process 999 ") && svg.contains("The 16 longest of 31"));
    }
}
