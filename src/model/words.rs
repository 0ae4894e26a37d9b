//! Enums that are read, shown and stored as one word each.

use super::Invalid;

/// Finds `text` among `words`, whatever its letter case, its padding, or its choice of `-` and `_`.
pub fn position(words: &[&str], text: &str) -> Result<usize, Invalid> {
    let fold = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    let found = words.iter().position(|word| word.bytes().map(fold).eq(text.trim().bytes().map(fold)));
    found.ok_or_else(|| Invalid(format!("{} is not one of: {}", super::quoted(text), words.join(", "))))
}

macro_rules! words {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$note:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$note])* $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];
            pub const WORDS: &[&str] = &[$($word),+];

            pub fn as_str(self) -> &'static str {
                Self::WORDS[self as usize]
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::model::words::position(Self::WORDS, text).map(|index| Self::ALL[index])
            }
        }

        $crate::model::words::as_text!($name);

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.pad(self.as_str())
            }
        }
    };
}

/// Stores a type as its `Display` text, and checks it with its `FromStr` when it is read.
macro_rules! as_text {
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use {as_text, words};
