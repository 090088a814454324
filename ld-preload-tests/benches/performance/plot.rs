//! Plots the share that each tenant asked for against the card time that it received, as SVG.

use crate::accuracy::Point;
use crate::limiter::Limiter;

const SIDE: f64 = 240.0;
const MARGIN: f64 = 50.0;

/// Draws one square for each limiter. A point on the diagonal is a tenant that received exactly its share.
pub fn draw(limiters: &[Limiter], points: &[Point]) -> String {
    let (width, height) = (limiters.len() as f64 * (SIDE + MARGIN) + MARGIN / 2.0, SIDE + 2.0 * MARGIN);
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12" text-anchor="middle">
<rect width="100%" height="100%" fill="white"/>
<text transform="translate(16 {}) rotate(-90)">Received, % of a simulated card</text>
"#,
        height / 2.0
    );
    let along = |percent: f64| percent * SIDE / 100.0;
    for (index, limiter) in limiters.iter().enumerate() {
        let (left, middle, name) = (MARGIN + index as f64 * (SIDE + MARGIN), SIDE / 2.0, limiter.name());
        svg += &format!(
            r#"<g transform="translate({left} {})">
<path d="M0 0H{SIDE}V-{SIDE}H0ZL{SIDE} -{SIDE}" fill="none" stroke="darkgrey"/>
<text x="{middle}" y="-{}" font-weight="bold">{}</text><text x="{middle}" y="36">Asked for, cores</text>
"#,
            MARGIN + SIDE,
            SIDE + 14.0,
            name.replace('&', "&amp;").replace('<', "&lt;")
        );
        for tick in [0.0, 25.0, 50.0, 75.0, 100.0] {
            svg += &format!(
                r#"<text x="{}" y="16">{tick}</text><text x="-14" y="{}">{tick}</text>"#,
                along(tick),
                4.0 - along(tick)
            );
        }
        for Point { asked, received, .. } in points.iter().filter(|point| point.limiter == name) {
            let (x, y) = (along(*asked), -along(*received));
            svg += &format!(r#"<circle cx="{x:.0}" cy="{y:.1}" r="3" fill="steelblue" opacity=".4"/>"#);
        }
        svg += "</g>\n";
    }
    svg + "</svg>\n"
}
