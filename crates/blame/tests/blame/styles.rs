//! Programs in other styles than the cases, from `programs/`.

use whyoom_blame::Fault::*;

use crate::question::{ask_having_seen, describe, files};

const MARK: &str = "  # <-";

fn programs(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.split("\n=== ").skip(1).map(|section| section.split_once('\n').unwrap())
}

/// Splits off the end of a heading: parts of lines, innermost first, with ` < ` between them.
fn stack_after<'t>(heading: &'t str, sign: &str) -> (&'t str, Vec<&'t str>) {
    heading
        .split_once(sign)
        .map_or((heading, Vec::new()), |(rest, lines)| (rest, lines.split(" < ").collect()))
}

#[test]
fn each_holder_leads_to_the_marked_line() {
    let (mut answers, mut wrong) = (String::new(), Vec::new());
    for (heading, text) in programs(include_str!("programs/holders.txt")) {
        let (heading, stored) = stack_after(heading, " | ! ");
        let (heading, allocated) = stack_after(heading, " | @ ");
        let [name, fault, holder] = heading.splitn(3, " | ").collect::<Vec<_>>()[..] else {
            panic!("{heading}")
        };
        let faults = [
            Retained,
            Graph,
            View,
            Cycle,
            Stale,
            Intermediate,
            Leftover,
            LeftoverView,
            LeftoverGraph,
            FinishedLoss,
            UsedEarly,
        ];
        let fault = faults.into_iter().find(|known| format!("{known:?}") == fault).unwrap();
        let marked = files(text).into_iter().find_map(|(file, code)| {
            Some((file, code.lines().position(|line| line.ends_with(MARK))? as u32 + 1))
        });
        let text = text.replace(MARK, "");
        let answer = ask_having_seen(&text, fault, holder, &allocated, &stored);
        if answer.as_ref().map(|answer| (answer.blame.file.clone(), answer.blame.line)) != marked {
            wrong.push(name);
        }
        answers += &format!("== {name}\n{}", describe(&text, answer));
    }
    insta::assert_snapshot!(answers);
    assert_eq!(wrong, [""; 0]);
}
