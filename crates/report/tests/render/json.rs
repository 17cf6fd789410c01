use std::path::Path;

use whyoom_report::json;

#[test]
fn the_published_schema_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/report.schema.json");
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(&path, json::schema()).unwrap();
    }
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert!(
        parse(&std::fs::read_to_string(path).unwrap()) == parse(&json::schema()),
        "the report model changed; run `UPDATE_SCHEMA=1 cargo test -p whyoom-report schema`"
    );
}

#[test]
fn what_is_unknown_is_null() {
    let report: serde_json::Value = json::render(&crate::samples::leak()).parse().unwrap();
    assert_eq!(report["findings"][0]["blame"], serde_json::json!({"file": "evaluate.py", "line": 19}));
    assert_eq!(report["memories"][0]["final"], 276_480_000);
    assert_eq!(report["memories"][0].get("peak_requested"), Some(&serde_json::Value::Null));
}
