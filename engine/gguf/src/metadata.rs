//! A file's keys and values.

use std::collections::BTreeMap;

use crate::Error;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(String),
    /// All of one kind.
    Array(Vec<Value>),
    U64(u64),
    I64(i64),
    F64(f64),
}

impl Value {
    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(value) => value.into(),
            Self::I8(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::I16(value) => value.into(),
            Self::U32(value) => value.into(),
            Self::I32(value) => value.into(),
            Self::U64(value) => value.into(),
            Self::I64(value) => value.into(),
            _ => return None,
        })
    }
}

macro_rules! into_value {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
into_value!(u16 => U16, u32 => U32, i32 => I32, u64 => U64, f32 => F32, bool => Bool, String => String, &str => String);

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(values: Vec<T>) -> Self {
        Self::Array(values.into_iter().map(Into::into).collect())
    }
}

/// A type that a value can be read as. Writers disagree on integer widths, so any width that fits will do.
pub trait FromValue: Sized {
    fn description() -> String;
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty: $description:literal, $value:ident => $read:expr;)*) => {$(
        impl FromValue for $type {
            fn description() -> String {
                $description.into()
            }

            fn from_value($value: &Value) -> Option<Self> {
                $read
            }
        }
    )*};
}
from_value! {
    // Sizes stop at 32 bits so that the product of two cannot overflow.
    usize: "a whole number below 2^32", value => u32::from_value(value).map(|size| size as usize);
    u32: "a whole number below 2^32", value => value.integer()?.try_into().ok();
    u64: "a whole number", value => value.integer()?.try_into().ok();
    i32: "a 32-bit integer", value => value.integer()?.try_into().ok();
    f32: "a number", value => match *value {
        Value::F32(number) => Some(number),
        Value::F64(number) => Some(number as f32),
        _ => value.integer().map(|number| number as f32),
    };
    bool: "true or false", value => match *value {
        Value::Bool(flag) => Some(flag),
        _ => value.integer().map(|number| number != 0),
    };
    String: "text", value => if let Value::String(text) = value { Some(text.clone()) } else { None };
}

impl<T: FromValue> FromValue for Vec<T> {
    fn description() -> String {
        format!("a list, each item {}", T::description())
    }

    fn from_value(value: &Value) -> Option<Self> {
        let Value::Array(items) = value else { return None };
        items.iter().map(T::from_value).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Returns the value that the key had before.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, Error> {
        let wrong_type = || Error::WrongType { key: key.into(), expected: T::description() };
        self.get(key).map(|value| T::from_value(value).ok_or_else(wrong_type)).transpose()
    }

    pub fn required<T: FromValue>(&self, key: &str) -> Result<T, Error> {
        self.optional(key)?.ok_or_else(|| Error::MissingKey(key.into()))
    }
}
