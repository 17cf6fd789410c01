//! Programs in other styles than the cases, from `programs/`.

use whyoom_source::culprit::Fault;

use crate::question::{ask, describe};
use crate::rules::{CHECKER, rules_found};

const MARK: &str = "  # <-";

fn programs(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.split("\n=== ").skip(1).map(|section| section.split_once('\n').unwrap())
}

#[test]
fn each_holder_leads_to_the_marked_line() {
    let (mut answers, mut wrong) = (String::new(), Vec::new());
    for (heading, text) in programs(include_str!("programs/holders.txt")) {
        let (heading, allocated) =
            heading.split_once(" | @ ").map_or((heading, None), |(rest, line)| (rest, Some(line)));
        let [name, fault, holder] = heading.splitn(3, " | ").collect::<Vec<_>>()[..] else {
            panic!("{heading}")
        };
        let faults = [Fault::Retained, Fault::Graph, Fault::View, Fault::Cycle, Fault::Stale];
        let fault = faults.into_iter().find(|known| format!("{known:?}") == fault).unwrap();
        let marked = text.lines().position(|line| line.ends_with(MARK)).map(|index| index as u32 + 1);
        let text = text.replace(MARK, "");
        let answer = ask(&text, fault, holder, allocated.as_slice());
        if answer.as_ref().map(|answer| answer.blame.line) != marked {
            wrong.push(name);
        }
        answers += &format!("== {name}\n{}", describe(&text, answer));
    }
    insta::assert_snapshot!(answers);
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn rules_flag_the_marked_lines_and_patches_cure_them() {
    let (mut patches, mut wrong) = (String::new(), Vec::new());
    for (name, text) in programs(include_str!("programs/rules.txt")) {
        let marks =
            text.lines().enumerate().filter_map(|(index, line)| Some((index, line.split_once(MARK)?.1)));
        let marked: Vec<_> =
            marks.flat_map(|(index, ids)| ids.split(',').map(move |id| (index, id.trim()))).collect();
        let diagnostics = CHECKER.check(text).unwrap();
        let found: Vec<_> = diagnostics
            .iter()
            .map(|found| (text[..found.span.start].matches('\n').count(), found.rule.id()))
            .collect();
        let (patched, _) = CHECKER.fix(text, true).unwrap();
        if found != marked || !rules_found(&patched).is_empty() {
            wrong.push((name, found, rules_found(&patched)));
        }
        let added = patched.lines().filter(|line| !text.lines().any(|old| old == *line));
        patches.extend(added.map(|line| format!("{name}: {}\n", line.split(MARK).next().unwrap())));
    }
    insta::assert_snapshot!(patches);
    assert_eq!(wrong, []);
}
