//! The names by which aliquot's parts find each other's work in a cluster.

/// The DRA driver, its device class, and the domain of its attributes.
pub const DRIVER: &str = "aliquot.dev";

/// The extended resource for memory.
pub const MEMORY_MIB: &str = "aliquot.dev/memory-mib";
/// The extended resource for time, and the annotation for it.
pub const CORES: &str = "aliquot.dev/cores";
/// The extended resource for the number of cards.
pub const CARDS: &str = "aliquot.dev/gpu";

/// The node annotation with the cards that its agent offers.
pub const NODE_CARDS: &str = "node.aliquot.dev/cards";

/// With a container's name, the pod annotation with that container's present policy.
pub const POLICY_PREFIX: &str = "policy.aliquot.dev/";
/// The pod annotation with what it was admitted with.
pub const BOOKING: &str = "booking.aliquot.dev/record";
/// The pod annotation with the [`Hold`](crate::Hold) that it has a part in.
pub const HOLD: &str = "booking.aliquot.dev/hold";
/// The pod annotation with the usable MiB of the card as whose part its share is charged.
pub const CHARGED_AS: &str = "booking.aliquot.dev/charged-as";
/// The pod label with the name of its claim's template.
pub const TEMPLATE_LABEL: &str = "booking.aliquot.dev/template";
/// What a pod calls its claim.
pub const POD_CLAIM: &str = "aliquot-share";

/// With a container's name, the volume that holds its ledger in attach mode.
pub const LEDGER_VOLUME_PREFIX: &str = "aliquot-ledger-";

/// The request that books a pod's room on one of its cards.
pub fn card_request(slot: u64) -> String {
    format!("card-{slot}")
}

/// The request through which a tenant's container gets its devices. The kubelet gives the same to all who
/// name one request, so each tenant after the first has one of its own, which books nothing.
pub fn tenant_request(tenant: usize) -> String {
    if tenant == 0 { card_request(0) } else { format!("tenant-{tenant}") }
}

/// A container's name can be as long as a volume's, so a long one is cut and told apart by its hash.
pub fn volume(prefix: &str, container: &str) -> String {
    const MAX_LENGTH: usize = 63;
    let name = format!("{prefix}{container}");
    if name.len() <= MAX_LENGTH {
        return name;
    }
    let fnv_hash =
        name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{name:.54}-{fnv_hash:08x}")
}
