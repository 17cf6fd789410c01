//! A pickle's values, four bytes each. Snapshots repeat the same strings, keys and lists of frames
//! for every event, so equal ones are kept once. Values refer to each other by index, and nothing
//! recurses: depth and cycles are harmless.

use std::hash::BuildHasher;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Error, limits};

/// A kind in the low bits, and above them an integer or an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(u32);

const KIND_BITS: u32 = 3;
const SMALL: u32 = 0;
const LARGE: u32 = 1;
const TEXT: u32 = 2;
const LIST: u32 = 3;
const DICT: u32 = 4;
const _: () = assert!(limits::VALUES < 1 << (32 - KIND_BITS));

impl Value {
    /// What no part of a snapshot is read from: `None`, floats, bytes and negative numbers.
    pub const OTHER: Value = Value(5);

    fn new(kind: u32, index: usize) -> Value {
        Value((index as u32) << KIND_BITS | kind)
    }

    fn index(self, kind: u32) -> Option<usize> {
        (self.0 & ((1 << KIND_BITS) - 1) == kind).then_some((self.0 >> KIND_BITS) as usize)
    }
}

/// A stretch of `Pickle::items`; or, if `length` is `GROWN`, an index into `Pickle::grown`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Items {
    start: u32,
    length: u32,
}

const GROWN: u32 = u32::MAX;

#[derive(Default)]
pub struct Pickle {
    pub root: Option<Value>,
    /// The length of the pickle.
    pub bytes: u64,
    numbers: Vec<u64>,
    texts: IndexSet<Box<str>, FxBuildHasher>,
    lists: Vec<Items>,
    /// Keys, and values.
    dicts: Vec<(Items, Items)>,
    items: Vec<Value>,
    /// The items of containers that were filled in several batches.
    grown: Vec<Vec<Value>>,
    by_hash: FxHashMap<u64, Items>,
    kept: usize,
}

impl Pickle {
    /// Counts what is about to be kept, in values of four bytes.
    pub(super) fn keep(&mut self, values: usize) -> Result<(), Error> {
        self.kept += values;
        if self.kept > limits::VALUES {
            return Err(Error::TooLarge(format!("{} million values", limits::VALUES / 1_000_000)));
        }
        Ok(())
    }

    pub(super) fn add_number(&mut self, number: u64) -> Result<Value, Error> {
        if number < 1 << (32 - KIND_BITS) {
            return Ok(Value::new(SMALL, number as usize));
        }
        self.keep(2)?;
        self.numbers.push(number);
        Ok(Value::new(LARGE, self.numbers.len() - 1))
    }

    pub(super) fn add_text(&mut self, text: &str) -> Result<Value, Error> {
        if let Some(known) = self.find_text(text) {
            return Ok(known);
        }
        self.keep(12 + text.len() / 4)?;
        Ok(Value::new(TEXT, self.texts.insert_full(text.into()).0))
    }

    /// Tuples and sets are lists too.
    pub(super) fn add_list(&mut self) -> Result<Value, Error> {
        self.keep(2)?;
        self.lists.push(Items::default());
        Ok(Value::new(LIST, self.lists.len() - 1))
    }

    pub(super) fn add_dict(&mut self) -> Result<Value, Error> {
        self.keep(4)?;
        self.dicts.push(Default::default());
        Ok(Value::new(DICT, self.dicts.len() - 1))
    }

    pub(super) fn append(&mut self, list: Value, values: &[Value]) -> Result<(), Error> {
        let index = list.index(LIST).ok_or_else(|| Error::Damaged("it appends to what is no list".into()))?;
        self.lists[index] = self.extend(self.lists[index], values, true)?;
        Ok(())
    }

    pub(super) fn insert(&mut self, dict: Value, keys: &[Value], values: &[Value]) -> Result<(), Error> {
        let index =
            dict.index(DICT).ok_or_else(|| Error::Damaged("it sets a key of what is no dict".into()))?;
        let (old_keys, old_values) = self.dicts[index];
        self.dicts[index] = (self.extend(old_keys, keys, true)?, self.extend(old_values, values, false)?);
        Ok(())
    }

    fn extend(&mut self, old: Items, values: &[Value], often_repeated: bool) -> Result<Items, Error> {
        if old.length == GROWN {
            self.keep(values.len())?;
            self.grown[old.start as usize].extend(values);
            return Ok(old);
        }
        if old.length > 0 {
            self.keep(6 + old.length as usize + values.len())?;
            self.grown.push([self.slice(old), values].concat());
            return Ok(Items { start: self.grown.len() as u32 - 1, length: GROWN });
        }
        let new = Items { start: self.items.len() as u32, length: values.len() as u32 };
        if often_repeated {
            let hash = FxBuildHasher.hash_one(values);
            match self.by_hash.get(&hash) {
                Some(&known) if self.slice(known) == values => return Ok(known),
                _ => self.by_hash.insert(hash, new),
            };
            self.keep(6)?;
        }
        self.keep(values.len())?;
        self.items.extend(values);
        Ok(new)
    }

    pub fn slice(&self, items: Items) -> &[Value] {
        match items.length {
            GROWN => &self.grown[items.start as usize],
            length => &self.items[items.start as usize..][..length as usize],
        }
    }

    pub fn number(&self, value: Value) -> Option<u64> {
        value.index(SMALL).map(|small| small as u64).or_else(|| Some(self.numbers[value.index(LARGE)?]))
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        Some(&self.texts[value.index(TEXT)?])
    }

    /// The value of every string equal to `text`, if there is one.
    pub fn find_text(&self, text: &str) -> Option<Value> {
        self.texts.get_index_of(text).map(|index| Value::new(TEXT, index))
    }

    /// A list's items. Equal lists mostly have the same `Items`, which makes that a key for a cache.
    pub fn list(&self, value: Value) -> Option<Items> {
        Some(self.lists[value.index(LIST)?])
    }

    pub fn field(&self, dict: Value, key: Value) -> Option<Value> {
        let (keys, values) = self.dicts[dict.index(DICT)?];
        let place = self.slice(keys).iter().take(limits::FIELDS).position(|&known| known == key)?;
        self.slice(values).get(place).copied()
    }
}
