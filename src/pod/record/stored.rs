//! Converts between the types that the daemon works with and their copies in records.

use std::collections::BTreeMap;

/// The stored copy of a type.
pub trait Stored {
    /// The type that the daemon works with.
    type Live;

    /// Returns the copy to store.
    fn store(live: &Self::Live) -> Self;

    /// Returns the value that was stored.
    fn load(self) -> Self::Live;
}

/// Declares the stored copy of a struct, and converts between the two field by field. If the live
/// struct gains or renames a field, this fails to compile until somebody decides how to store it.
macro_rules! stored_struct {
    (
        $(#[$attribute:meta])*
        struct $name:ident for $live:path {
            $($(#[$field_attribute:meta])* $field:ident: $kind:ty,)+
        }
    ) => {
        $(#[$attribute])*
        #[derive(Default, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$field_attribute])* $field: $kind,)+
        }

        impl Stored for $name {
            type Live = $live;

            fn store(live: &Self::Live) -> Self {
                Self { $($field: Stored::store(&live.$field),)+ }
            }

            fn load(self) -> Self::Live {
                Self::Live { $($field: self.$field.load(),)+ }
            }
        }
    };
}
pub(super) use stored_struct;

/// Declares that each of these types is stored as it is.
macro_rules! stored_as_is {
    ($($kind:ty),+) => {$(
        impl Stored for $kind {
            type Live = Self;

            fn store(live: &Self) -> Self {
                live.clone()
            }

            fn load(self) -> Self {
                self
            }
        }
    )+};
}
stored_as_is!(bool, i32, i64, u16, u32, String, BTreeMap<String, String>, BTreeMap<String, u64>);

impl<T: Stored> Stored for Option<T> {
    type Live = Option<T::Live>;

    fn store(live: &Self::Live) -> Self {
        live.as_ref().map(T::store)
    }

    fn load(self) -> Self::Live {
        self.map(T::load)
    }
}

impl<T: Stored> Stored for Vec<T> {
    type Live = Vec<T::Live>;

    fn store(live: &Self::Live) -> Self {
        live.iter().map(T::store).collect()
    }

    fn load(self) -> Self::Live {
        self.into_iter().map(T::load).collect()
    }
}
