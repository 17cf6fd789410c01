//! The pickle stack machine, for the data opcodes of protocols 2 to 5, under `pickletools`' names.

use std::io::{BufRead, BufReader, Read};

use whyoom_evidence::units::size;

use super::{Pickle, Value};
use crate::{Error, limits};

const MARK: u8 = b'(';
const STOP: u8 = b'.';
const POP: u8 = b'0';
const POP_MARK: u8 = b'1';
const DUP: u8 = b'2';
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const NONE: u8 = b'N';
const BINFLOAT: u8 = b'G';
const BINSTRING: u8 = b'T';
const SHORT_BINSTRING: u8 = b'U';
const BINUNICODE: u8 = b'X';
const BINBYTES: u8 = b'B';
const SHORT_BINBYTES: u8 = b'C';
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const GLOBAL: u8 = b'c';
const INST: u8 = b'i';
const BINPERSID: u8 = b'Q';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';
const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
const TUPLE: u8 = b't';
const EMPTY_DICT: u8 = b'}';
const EMPTY_LIST: u8 = b']';
const EMPTY_TUPLE: u8 = b')';
const PROTO: u8 = 0x80;
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const LONG1: u8 = 0x8a;
const SHORT_BINUNICODE: u8 = 0x8c;
const BINUNICODE8: u8 = 0x8d;
const BINBYTES8: u8 = 0x8e;
const EMPTY_SET: u8 = 0x8f;
const ADDITEMS: u8 = 0x90;
const FROZENSET: u8 = 0x91;
const STACK_GLOBAL: u8 = 0x93;
const MEMOIZE: u8 = 0x94;
const FRAME: u8 = 0x95;
const BYTEARRAY8: u8 = 0x96;

/// How much of an object's name is quoted in the refusal.
const NAME_BYTES: u64 = 100;

pub fn read(input: &mut dyn Read) -> Result<Pickle, Error> {
    let mut machine = Machine {
        input: BufReader::with_capacity(1 << 16, input.take(limits::PICKLE_BYTES)),
        pickle: Pickle::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        bytes: Vec::new(),
        pairs: Default::default(),
    };
    let root = machine.run();
    let unread = machine.input.get_ref().limit();
    match root {
        Err(Error::CutShort) if unread == 0 => Err(Error::TooLarge(size(limits::PICKLE_BYTES))),
        root => {
            (machine.pickle.root, machine.pickle.bytes) = (Some(root?), limits::PICKLE_BYTES - unread);
            Ok(machine.pickle)
        }
    }
}

struct Machine<'a> {
    input: BufReader<std::io::Take<&'a mut dyn Read>>,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// Buffers, kept between opcodes.
    bytes: Vec<u8>,
    pairs: (Vec<Value>, Vec<Value>),
}

fn damaged(how: &str) -> Error {
    Error::Damaged(how.to_owned())
}

impl Machine<'_> {
    fn run(&mut self) -> Result<Value, Error> {
        loop {
            let [opcode] = self.take()?;
            let value = match opcode {
                BINGET => self.integer::<1>().and_then(|index| self.recall(index))?,
                LONG_BINGET => self.integer::<4>().and_then(|index| self.recall(index))?,
                STOP => return self.top(),
                _ => match self.step(opcode)? {
                    Some(value) => value,
                    None => continue,
                },
            };
            if self.stack.len() >= limits::PENDING {
                return Err(Error::TooLarge(format!(
                    "{} million values in a batch",
                    limits::PENDING / 1_000_000
                )));
            }
            self.stack.push(value);
        }
    }

    /// Carries out an opcode, and gives the value that it pushes.
    fn step(&mut self, opcode: u8) -> Result<Option<Value>, Error> {
        Ok(Some(match opcode {
            BININT1 => self.integer::<1>().and_then(|number| self.pickle.add_number(number))?,
            BININT2 => self.integer::<2>().and_then(|number| self.pickle.add_number(number))?,
            BININT => self.long(4)?,
            LONG1 => self.integer::<1>().and_then(|length| self.long(length))?,
            NEWTRUE | NEWFALSE => self.pickle.add_number((opcode == NEWTRUE).into())?,
            NONE => Value::OTHER,
            BINFLOAT => self.take::<8>().map(|_| Value::OTHER)?,
            SHORT_BINUNICODE | SHORT_BINSTRING => self.text::<1>()?,
            BINUNICODE | BINSTRING => self.text::<4>()?,
            BINUNICODE8 => self.text::<8>()?,
            SHORT_BINBYTES => self.blob::<1>()?,
            BINBYTES => self.blob::<4>()?,
            BINBYTES8 | BYTEARRAY8 => self.blob::<8>()?,
            EMPTY_DICT => self.pickle.add_dict()?,
            EMPTY_LIST | EMPTY_TUPLE | EMPTY_SET => self.pickle.add_list()?,
            TUPLE | FROZENSET => self.marked().and_then(|start| self.tuple(start))?,
            TUPLE1..=TUPLE3 => {
                self.last(usize::from(opcode - TUPLE1) + 1).and_then(|start| self.tuple(start))?
            }
            DUP => self.top()?,
            _ => return self.change(opcode).map(|()| None),
        }))
    }

    /// Carries out an opcode that pushes nothing.
    fn change(&mut self, opcode: u8) -> Result<(), Error> {
        match opcode {
            MARK if self.marks.len() >= limits::NESTING => {
                return Err(Error::Tangled(format!("it is nested over {} deep", limits::NESTING)));
            }
            MARK => self.marks.push(self.stack.len()),
            MEMOIZE => self.remember(self.memo.len() as u64)?,
            BINPUT => self.integer::<1>().and_then(|index| self.remember(index))?,
            LONG_BINPUT => self.integer::<4>().and_then(|index| self.remember(index))?,
            APPEND => self.last(1).and_then(|start| self.append(start))?,
            APPENDS | ADDITEMS => self.marked().and_then(|start| self.append(start))?,
            SETITEM => self.last(2).and_then(|start| self.insert(start))?,
            SETITEMS => self.marked().and_then(|start| self.insert(start))?,
            POP => self.last(1).map(|start| self.stack.truncate(start))?,
            POP_MARK => self.marked().map(|start| self.stack.truncate(start))?,
            FRAME => self.take::<8>().map(drop)?,
            PROTO => match self.take()? {
                [2..=5] => {}
                [other] => return Err(Error::Protocol(other.to_string())),
            },
            GLOBAL | INST => return Err(Error::Objects(format!("{}.{}", self.line()?, self.line()?))),
            STACK_GLOBAL => {
                let names = self.stack[self.last(2)?..].iter().filter_map(|&name| self.pickle.text(name));
                let name = names.collect::<Vec<_>>().join(".");
                return Err(Error::Objects(name.chars().take(NAME_BYTES as usize).collect()));
            }
            BINPERSID => return Err(Error::Objects("tensors".into())),
            _ => {
                return Err(Error::Damaged(format!(
                    "it has the opcode {opcode:#04x}, which no snapshot uses"
                )));
            }
        }
        Ok(())
    }

    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    #[inline]
    fn integer<const N: usize>(&mut self) -> Result<u64, Error> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.take::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    fn fill(&mut self, length: u64) -> Result<(), Error> {
        if length > limits::STRING_BYTES {
            return Err(Error::Tangled(format!("it has a string of over {}", size(limits::STRING_BYTES))));
        }
        self.bytes.resize(length as usize, 0);
        Ok(self.input.read_exact(&mut self.bytes)?)
    }

    /// A signed number of `length` bytes.
    fn long(&mut self, length: u64) -> Result<Value, Error> {
        self.fill(length)?;
        let negative = self.bytes.last().is_some_and(|&top| top >= 0x80);
        let number = self
            .bytes
            .iter()
            .rev()
            .try_fold(0_u64, |sum, &byte| Some(sum.checked_mul(256)? + u64::from(byte)));
        number.filter(|_| !negative).map_or(Ok(Value::OTHER), |number| self.pickle.add_number(number))
    }

    fn text<const N: usize>(&mut self) -> Result<Value, Error> {
        self.blob::<N>()?;
        self.pickle.add_text(&String::from_utf8_lossy(&self.bytes))
    }

    fn blob<const N: usize>(&mut self) -> Result<Value, Error> {
        let length = self.integer::<N>()?;
        self.fill(length).map(|()| Value::OTHER)
    }

    fn line(&mut self) -> Result<String, Error> {
        let mut line = Vec::new();
        (&mut self.input).take(NAME_BYTES).read_until(b'\n', &mut line)?;
        Ok(String::from_utf8_lossy(&line).trim().to_owned())
    }

    fn top(&self) -> Result<Value, Error> {
        self.last(1).map(|start| self.stack[start])
    }

    /// Where the last `count` values start.
    fn last(&self, count: usize) -> Result<usize, Error> {
        self.stack.len().checked_sub(count).ok_or_else(|| damaged("it uses a value that it never gave"))
    }

    /// Where the values since the last mark start.
    fn marked(&mut self) -> Result<usize, Error> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len());
        start.ok_or_else(|| damaged("it ends a batch that it never began"))
    }

    #[inline]
    fn recall(&self, index: u64) -> Result<Value, Error> {
        self.memo
            .get(index as usize)
            .copied()
            .ok_or_else(|| damaged("it refers to a value that it never gave"))
    }

    fn remember(&mut self, index: u64) -> Result<(), Error> {
        // Picklers number what they remember in order, from 0 or from 1.
        if index > self.memo.len() as u64 + 1 {
            return Err(damaged("it numbers its values out of order"));
        }
        self.pickle.keep(1)?;
        self.memo.resize(self.memo.len().max(index as usize + 1), Value::OTHER);
        self.memo[index as usize] = self.top()?;
        Ok(())
    }

    fn tuple(&mut self, start: usize) -> Result<Value, Error> {
        let tuple = self.pickle.add_list()?;
        self.pickle.append(tuple, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(tuple)
    }

    fn container(&self, start: usize) -> Result<Value, Error> {
        self.stack[..start].last().copied().ok_or_else(|| damaged("it fills a container that it never gave"))
    }

    fn append(&mut self, start: usize) -> Result<(), Error> {
        self.pickle.append(self.container(start)?, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
    }

    fn insert(&mut self, start: usize) -> Result<(), Error> {
        let dict = self.container(start)?;
        let (pairs, []) = self.stack[start..].as_chunks() else { return Err(damaged("a key has no value")) };
        let (keys, values) = &mut self.pairs;
        keys.clear();
        values.clear();
        keys.extend(pairs.iter().map(|[key, _]| key));
        values.extend(pairs.iter().map(|[_, value]| value));
        self.pickle.insert(dict, keys, values)?;
        self.stack.truncate(start);
        Ok(())
    }
}
