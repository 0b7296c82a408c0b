//! Cost against the number of Services, as SVG.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::{
    ChartBuilder, Circle, Color, IntoDrawingArea, IntoLogRange, LineSeries, PathElement, RGBColor,
    SVGBackend, SeriesLabelPosition, WHITE,
};

use super::measure::Measure;
use super::results::{Figure, Results, real, rounded};

/// Okabe and Ito's, which the colour-blind can tell apart; by contender.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(100, 100, 100),
];

/// Writes `ID.svg` for each measure that was taken at several sizes.
pub fn write_all(results: &Results, folder: &Path) -> Result<()> {
    for measure in results.distinct(|figure| figure.measure) {
        let figures = results.0.iter().filter(|it| it.measure == measure && it.quartile(1) > 0.0);
        let figures: Vec<_> = figures.collect();
        if figures.iter().any(|figure| figure.services != figures[0].services) {
            let path = folder.join(format!("{}.svg", measure.id));
            draw(measure, &figures, &path)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

fn draw(measure: Measure, figures: &[&Figure], path: &Path) -> Result<()> {
    let size = |figure: &Figure| real(figure.services.unwrap_or(1));
    let span = |values: Vec<f64>, margin: f64| {
        let least = values.iter().copied().fold(f64::MAX, f64::min);
        least / margin..values.into_iter().fold(0.0, f64::max) * margin
    };
    let across = span(figures.iter().map(|it| size(it)).collect(), 1.3);
    let up = span(figures.iter().flat_map(|it| [it.quartile(1), it.quartile(3)]).collect(), 4.0);
    let area = SVGBackend::new(path, (640, 380)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(measure.title, ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(across.log_scale(), up.log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc("Services")
        .y_desc(measure.unit)
        .x_label_formatter(&|&value| rounded(value))
        .y_label_formatter(&|&value| rounded(value))
        .draw()?;
    let mut contenders: Vec<_> = figures.iter().map(|figure| figure.contender).collect();
    contenders.sort();
    contenders.dedup();
    for contender in contenders {
        let colour = COLOURS[contender as usize % COLOURS.len()];
        let own = || figures.iter().filter(|figure| figure.contender == contender);
        let middle = |figure: &&Figure| (size(figure), figure.median());
        let spread = |figure: &&Figure| [1, 3].map(|which| (size(figure), figure.quartile(which)));
        chart.draw_series(own().map(|figure| PathElement::new(spread(figure), colour)))?;
        chart.draw_series(own().map(|figure| Circle::new(middle(figure), 3, colour.filled())))?;
        chart
            .draw_series(LineSeries::new(own().map(middle), colour.stroke_width(2)))?
            .label(contender.title())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(area.present()?)
}
