//! The conversion between a record and the value that it stores.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use schedhost_core::{JobId, RentalId, Timestamp as DomainTimestamp};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

/// The stored form of a `T`.
pub(crate) trait Record<T>: Serialize + DeserializeOwned {
    fn from_value(value: &T) -> Self;
    fn into_value(self) -> T;
}

/// Defines a record, and converts it field by field to and from the type named after `for`.
///
/// The conversions name every field and variant, so one that is added to the core does not compile
/// until it is added here. `stored as current` keeps the name on disk when the core has another.
macro_rules! record {
    (
        $(#[$attribute:meta])*
        struct $name:ident for $value:ty {
            $($(#[$field_attribute:meta])* $field:ident $(as $current:ident)?: $type:ty,)*
        }
    ) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $(#[$attribute])*
        pub(crate) struct $name {
            $($(#[$field_attribute])* $field: $type,)*
        }

        impl Record<$value> for $name {
            fn from_value(value: &$value) -> Self {
                type Current = $value;
                let Current { $($($current:)? $field,)* } = value;
                Self { $($field: Record::from_value($field),)* }
            }

            fn into_value(self) -> $value {
                type Current = $value;
                $(let $field = Record::into_value(self.$field);)*
                Current { $($($current:)? $field,)* }
            }
        }
    };
    (
        $(#[$attribute:meta])*
        enum $name:ident for $value:ty {
            $($(#[$variant_attribute:meta])* $variant:ident $(($($field:ident: $type:ty),+))?
                $({$($named:ident: $named_type:ty),*})?,)*
        }
    ) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $(#[$attribute])*
        pub(crate) enum $name {
            $($(#[$variant_attribute])* $variant $(($($type),+))?
                $({$($named: $named_type),*})?,)*
        }

        impl Record<$value> for $name {
            fn from_value(value: &$value) -> Self {
                type Current = $value;
                match value {
                    $(Current::$variant $(($($field),+))? $({$($named),*})? => {
                        Self::$variant $(($(Record::from_value($field)),+))?
                            $({$($named: Record::from_value($named)),*})?
                    })*
                }
            }

            fn into_value(self) -> $value {
                type Current = $value;
                match self {
                    $(Self::$variant $(($($field),+))? $({$($named),*})? => {
                        Current::$variant $(($(Record::into_value($field)),+))?
                            $({$($named: Record::into_value($named)),*})?
                    })*
                }
            }
        }
    };
}

/// Milliseconds since the Unix epoch.
pub(super) type Timestamp = u64;

/// Makes each of these types its own record.
macro_rules! stored_as_is {
    ($($type:ty),+) => {$(
        impl Record<$type> for $type {
            fn from_value(value: &Self) -> Self {
                Clone::clone(value)
            }

            fn into_value(self) -> Self {
                self
            }
        }
    )+};
}

stored_as_is!(bool, u16, u32, u64, usize, i32, f64, String, PathBuf, Duration);
stored_as_is!(BTreeSet<String>, BTreeSet<usize>, Map<String, Value>);

/// Stores each of these wrappers as the number that it wraps.
macro_rules! stored_as_number {
    ($($wrapper:ident),+) => {$(
        impl Record<$wrapper> for u64 {
            fn from_value(value: &$wrapper) -> Self {
                value.0
            }

            fn into_value(self) -> $wrapper {
                $wrapper(self)
            }
        }
    )+};
}

stored_as_number!(JobId, RentalId, DomainTimestamp);

impl<T, R: Record<T>> Record<Option<T>> for Option<R> {
    fn from_value(value: &Option<T>) -> Self {
        value.as_ref().map(R::from_value)
    }

    fn into_value(self) -> Option<T> {
        self.map(R::into_value)
    }
}

impl<T, R: Record<T>> Record<Box<T>> for Box<R> {
    fn from_value(value: &Box<T>) -> Self {
        Box::new(R::from_value(value))
    }

    fn into_value(self) -> Box<T> {
        Box::new(R::into_value(*self))
    }
}

impl<T, R: Record<T>> Record<Vec<T>> for Vec<R> {
    fn from_value(values: &Vec<T>) -> Self {
        values.iter().map(R::from_value).collect()
    }

    fn into_value(self) -> Vec<T> {
        self.into_iter().map(R::into_value).collect()
    }
}

impl<K, T, R> Record<BTreeMap<K, T>> for BTreeMap<K, R>
where
    K: Record<K> + Ord,
    R: Record<T>,
{
    fn from_value(map: &BTreeMap<K, T>) -> Self {
        map.iter().map(|(key, value)| (K::from_value(key), R::from_value(value))).collect()
    }

    fn into_value(self) -> BTreeMap<K, T> {
        self.into_iter().map(|(key, record)| (key, record.into_value())).collect()
    }
}

impl<A, B, RA: Record<A>, RB: Record<B>> Record<(A, B)> for (RA, RB) {
    fn from_value((first, second): &(A, B)) -> Self {
        (RA::from_value(first), RB::from_value(second))
    }

    fn into_value(self) -> (A, B) {
        (self.0.into_value(), self.1.into_value())
    }
}
