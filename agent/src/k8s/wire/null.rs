//! Nulls in JSON and YAML.

use serde::{Deserialize, Deserializer};

/// Go writes an empty list as `null`, and people leave a YAML key without a value.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
