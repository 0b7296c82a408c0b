use sha2::{Digest, Sha256};

/// An ID for the maps. These outlive the agent, so the recipe must never change.
pub(super) fn digest(parts: &[&[u8]]) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    let bytes: [u8; 32] = hash.finalize().into();
    u64::from_be_bytes(bytes.as_chunks().0[0]).max(1)
}
