use insta::assert_snapshot;
use whyoom_diagnose::{Ended, Note, Report};
use whyoom_report::terminal::Look;
use whyoom_report::{compare, html, json, markdown, redact};

use crate::samples;

fn compared(before: &Report, after: &Report) -> String {
    compare::render(before, after, Look { columns: 100, colour: false })
}

#[test]
fn markdown_has_the_patch_whole() {
    let report = samples::leak();
    let text = markdown::render(&report);
    assert!(text.starts_with("**whyoom** on `evaluate.py`: **problem** (retained)\n\n```text\nleak: cuda:0"));
    assert!(text.ends_with(&format!("```diff\n{}```\n", report.findings[0].patch.as_ref().unwrap())));
}

#[test]
fn users_text_cannot_end_a_code_block() {
    let text = markdown::render(&samples::hostile());
    let fences: Vec<&str> = text.lines().filter(|line| line.starts_with("````")).collect();
    assert_eq!(fences, ["````text", "````", "````diff", "````"]);
    assert!(text.starts_with("**whyoom** on ```` </script>") && !text.contains('\u{1b}'));
}

#[test]
fn a_fixed_leak() {
    assert_snapshot!(compared(&samples::leak(), &samples::healthy()));
}

#[test]
fn a_finding_is_followed_to_another_line_and_not_called_gone_after_a_short_run() {
    let mut moved = samples::leak();
    moved.findings[0].blame = Some(samples::at("evaluate.py", 25));
    assert!(compared(&samples::leak(), &moved).contains("  remains  leak"));
    let short = Report { ended: Ended { step: Some(20), how: None }, ..samples::healthy() };
    assert!(compared(&samples::leak(), &short).contains("  not seen leak"));
    assert!(compared(&samples::healthy(), &samples::spike()).contains("  new      spike"));
}

#[test]
fn redaction_drops_keys_hosts_and_folders_from_every_format() {
    let mut report = samples::leak();
    report.program = "/home/secret one/evaluate.py".into();
    report.summary =
        r"600 steps of /home/secret one/evaluate.py on secret-host, with D:\secret\data.py".into();
    report.memories[0].node = Some("secret-host".into());
    report.memories[0].chart.peak_stacks = vec![(1, vec!["/srv/secret/net.py:3 forward".into()])];
    report.notes.push(Note {
        message: "`cache.get('secret')` in secret/a.py:3 fills /dev/shm".into(),
        ..Note::default()
    });
    let finding = &mut report.findings[0];
    finding.holder = Some(r#"table["a \"] secret"][*].rows"#.into());
    finding.blame = Some(samples::at("secret/evaluate.py", 19));
    finding.marks[0].text = "    table['secret'] = load(x)  # secret".into();
    finding.patch = Some(
        "--- a/secret/e.py\n+++ b/secret/e.py\n@@ -1,2 +1,2 @@\n secret\n-f('secret')\n+g('secret')\n".into(),
    );

    redact(&mut report);
    for text in [json::render(&report), html::render(&report), markdown::render(&report)] {
        assert!(!text.contains("secret"), "{text}");
    }
    let finding = &report.findings[0];
    assert_eq!(finding.holder.as_deref(), Some(r#"table["…"][*].rows"#));
    assert_eq!(finding.marks[0].text, "    table['******'] = load(x)  #*******");
    assert_eq!(report.summary, "600 steps of evaluate.py on node#1, with data.py");
    assert_eq!(report.notes[0].message, "`cache.get('******')` in a.py:3 fills /dev/shm");
}
