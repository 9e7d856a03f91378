//! The decode ladders as one picture, with a panel for each row.

use anyhow::Result;
use plotters::prelude::*;

use super::Point;
use crate::record::Weights;
use crate::spec::Spec;

const PANEL: (u32, u32) = (330, 300);

type Series = (&'static str, RGBColor, fn(&Point) -> Option<f64>);
const SERIES: [Series; 3] = [
    ("bandwidth limit", RGBColor(150, 150, 150), |point| point.limit),
    ("Pronghorn", RGBColor(200, 85, 20), |point| Some(point.ours)),
    ("llama.cpp", RGBColor(30, 90, 170), |point| Some(point.oracle)),
];

pub(super) fn svg(ladders: &[(&Spec, Vec<Point>)]) -> Result<String> {
    let mut text = String::new();
    let panels = ladders.len().max(1);
    let picture = SVGBackend::with_string(&mut text, (PANEL.0 * panels as u32, PANEL.1)).into_drawing_area();
    picture.fill(&WHITE)?;
    for (panel, (spec, points)) in picture.split_evenly((1, panels)).into_iter().zip(ladders) {
        let highest =
            points.iter().flat_map(|point| SERIES.map(|series| series.2(point))).flatten().fold(1.0, f64::max);
        let synthetic = points.iter().any(|point| matches!(point.record.weights, Weights::Synthetic { .. }));
        let mut chart = ChartBuilder::on(&panel)
            .caption(spec.title(), ("sans-serif", 18))
            .margin(10)
            .x_label_area_size(38)
            .y_label_area_size(58)
            .build_cartesian_2d(0..points.len().max(2) - 1, 0.0..1.05 * highest)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .max_light_lines(1)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|index| {
                points.get(*index).map(|point| point.concurrency.to_string()).unwrap_or_default()
            })
            .y_label_formatter(&|rate| format!("{rate:.0}"))
            .x_desc(if synthetic { "sequences (synthetic weights)" } else { "sequences" })
            .y_desc("tokens a second")
            .draw()?;
        for (name, colour, rate) in SERIES {
            let rates = points.iter().enumerate().filter_map(|(index, point)| Some((index, rate(point)?)));
            let style = colour.filled().stroke_width(2);
            let line = chart.draw_series(LineSeries::new(rates, style).point_size(2))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .draw()?;
    }
    picture.present()?;
    drop(picture);
    Ok(text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}
