//! From PyTorch's snapshots and error messages to evidence. Input is whatever a user was sent or
//! could copy, so nothing in it is executed or opened, and the work it can cause is bounded. This
//! crate reads from a stream that it is given, and needs neither torch nor a GPU.

mod error;
mod frames;
pub mod limits;
mod log;
mod pickle;
mod snapshot;

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use whyoom_evidence::{Crash, Run};

pub use error::Error;

#[derive(Debug)]
pub enum Imported {
    Snapshot(Box<Run>),
    Log(Box<Crash>),
}

/// Enough of a file to tell what kind it is.
const HEAD: u64 = 512;

/// Reads a snapshot or a log, gzipped or not. The content decides which; `name` only labels it.
pub fn read(name: &str, mut input: impl Read) -> Result<Imported, Error> {
    let head = read_head(&mut input)?;
    if !head.starts_with(b"\x1f\x8b") {
        return read_plain(name, &head, &mut input);
    }
    let mut inner = MultiGzDecoder::new(head.as_slice().chain(input));
    let imported = read_plain(name, &read_head(&mut inner)?, &mut inner)?;
    // The checksum comes last, and a pickle can be whole before it.
    io::copy(&mut inner.take(HEAD), &mut io::sink())?;
    Ok(imported)
}

fn read_head(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    input.take(HEAD).read_to_end(&mut head)?;
    Ok(head)
}

fn read_plain(name: &str, head: &[u8], rest: &mut dyn Read) -> Result<Imported, Error> {
    match head {
        [] => Err(Error::Empty),
        [b'P', b'K', 3, 4, ..] => Err(Error::Zip),
        // The number with which `torch.save` began its files before it wrote zip archives.
        [0x80, _, 0x8a, 10, 0x6c, 0xfc, 0x9c, 0x46, ..] => Err(Error::Checkpoint("torch.save")),
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => Err(Error::Checkpoint("safetensors")),
        [b'G', b'G', b'U', b'F', _, 0, ..] => Err(Error::Checkpoint("GGUF")),
        [0x80, ..] => {
            let pickle = pickle::read(&mut head.chain(rest))?;
            Ok(Imported::Snapshot(Box::new(snapshot::read(name, pickle)?)))
        }
        _ if head.starts_with(b"(dp") || head.starts_with(b"}q\0") => Err(Error::Protocol("0 or 1".into())),
        _ if head.starts_with(b"version https://git-lfs") => Err(Error::LfsPointer),
        _ if head.starts_with(b"{\"whyoom\":") => Err(Error::Recording),
        _ => Ok(Imported::Log(Box::new(log::read(name, head, rest)?))),
    }
}
