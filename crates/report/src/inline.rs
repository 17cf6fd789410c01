//! What the Python API shows: lists of holders, and HTML that sits inside a notebook's own page.

use maud::html;
use whyoom_diagnose::{Report, Standing};
use whyoom_evidence::units::size;

use crate::terminal::{self, Look};
use crate::text::{pad, printable, width, wrap};

/// A cell's output is about this wide.
pub const PLAIN: Look = Look { columns: 100, colour: false };

/// The answer as text, which survives a notebook's sanitiser, and then the whole page in a frame.
pub fn report(report: &Report) -> String {
    let fragment = html! {
        div.whyoom {
            pre { (terminal::render(report, PLAIN)) }
            details {
                summary { "Timeline and peak" }
                iframe title="whyoom report" sandbox="allow-scripts" style="width:100%;height:40em;border:0"
                    srcdoc=(crate::html::render(report)) {}
            }
        }
    };
    fragment.into_string()
}

/// One line for each holder under `heading`, and then the advice that goes with them.
pub fn holders(heading: &str, holders: &[Standing]) -> String {
    let cells = |holder: &Standing| {
        let (bytes, memory) = (holder.bytes.map(size), holder.memory.clone());
        [bytes, memory, Some(holder.path.clone()), holder.remark.clone()]
            .map(|cell| printable(&cell.unwrap_or_default()))
    };
    let rows: Vec<[String; 4]> = holders.iter().map(cells).collect();
    let widths = [0, 1, 2, 3].map(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let mut lines = wrap(heading, PLAIN.columns);
    for row in &rows {
        let filled = row.iter().zip(widths).filter(|(_, columns)| *columns > 0);
        let line: String = filled.map(|(cell, columns)| format!("  {}", pad(cell, columns))).collect();
        lines.push(line.trim_end().to_owned());
    }
    let mut advice: Vec<&str> = holders.iter().filter_map(|holder| holder.advice).collect();
    advice.sort_unstable();
    advice.dedup();
    lines.extend(advice.into_iter().flat_map(|advice| wrap(advice, PLAIN.columns)));
    lines.join("\n")
}
