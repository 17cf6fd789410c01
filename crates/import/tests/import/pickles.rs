use std::io::Write;

use flate2::write::GzEncoder;
use whyoom_import::{Error, Imported, read};

use crate::writer::Data::{Dict, List, Number};
use crate::writer::{History, text};

fn refusal(bytes: &[u8]) -> Error {
    read("file", bytes).unwrap_err()
}

fn sample() -> Vec<u8> {
    let mut history = History::default();
    history.train();
    history.snapshot().pickled()
}

#[test]
fn checkpoints_are_named_as_such() {
    assert!(matches!(refusal(b"PK\x03\x04\0\0\x08\x08"), Error::Zip));
    assert!(matches!(
        refusal(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."),
        Error::Checkpoint(_)
    ));
    assert!(matches!(refusal(b"\x40\0\0\0\0\0\0\0{\"weight\":{}}"), Error::Checkpoint("safetensors")));
    assert!(matches!(refusal(&Dict(vec![("epoch", Number(3))]).pickled()), Error::NotSnapshot(_)));
    assert!(matches!(refusal(&History::default().snapshot().pickled()), Error::BlankSnapshot));
}

#[test]
fn objects_are_refused_by_name() {
    for pickle in [&b"\x80\x02cos\nsystem\nX\x02\0\0\0ls\x85R."[..], b"\x80\x04\x8c\x02os\x8c\x06system\x93."]
    {
        assert!(matches!(refusal(pickle), Error::Objects(name) if name == "os.system"));
    }
}

#[test]
fn every_cut_is_called_a_cut() {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&sample()).unwrap();
    for whole in [sample(), encoder.finish().unwrap()] {
        assert!(matches!(read("file", &whole[..]), Ok(Imported::Snapshot(_))));
        for length in (2..whole.len()).step_by(7).chain([whole.len() - 1]) {
            assert!(matches!(refusal(&whole[..length]), Error::CutShort), "{length}");
        }
    }
}

#[test]
fn deep_nesting_and_false_lengths_are_refused() {
    assert!(matches!(refusal(&[&b"\x80\x02"[..], &b"](".repeat(5000)].concat()), Error::Tangled(_)));
    assert!(matches!(refusal(b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"), Error::Tangled(_)));
    assert!(matches!(refusal(b"\x80\x02Nr\xff\xff\xff\xff."), Error::Damaged(_)));
    // Nesting that uses no marks, and a list inside itself, are harmless.
    assert!(matches!(refusal(&[&b"\x80\x02N"[..], &[0x85; 200_000], b"."].concat()), Error::NotSnapshot(_)));
    assert!(matches!(refusal(b"\x80\x02]q\0h\0a."), Error::NotSnapshot(_)));
}

#[test]
fn a_small_file_that_unfolds_into_millions_of_blocks_is_refused() {
    let block = Dict(vec![("size", Number(0)), ("state", text("active_allocated"))]);
    let mut pickle = b"\x80\x02](".to_vec();
    Dict(vec![("total_size", Number(512)), ("blocks", List(vec![block; 2000]))]).write(&mut pickle);
    pickle.extend([&b"2".repeat(20_000)[..], b"e."].concat());
    assert!(matches!(refusal(&pickle), Error::Tangled(_)));
}

#[test]
fn sizes_that_would_overflow_are_refused() {
    let segment = Dict(vec![("total_size", Number(1 << 61))]);
    assert!(matches!(refusal(&List(vec![segment; 9]).pickled()), Error::NotSnapshot(_)));
}
