//! Why a request is refused. Each message names the field and the value, and says what to write.

use aliquot_share::InvalidValue;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{field}: {source}")]
    Value { field: String, source: InvalidValue },
    #[error("{field}: {value:?} {fault}; write {spelling:?}")]
    Spelling { field: String, value: String, fault: String, spelling: String },
    #[error("container {container:?}: {first} disagrees with {second}; make them equal, or remove one")]
    Disagreement { container: String, first: String, second: String },
    #[error("aliquot has no {kind} {key:?}; write the {advice}")]
    UnknownKey { kind: &'static str, key: String, advice: String },
    #[error("container {container:?} already has a mount at {path}, which aliquot needs; remove that mount")]
    MountTaken { container: String, path: String },
    #[error("the name {0:?} is one that aliquot needs for itself; choose another")]
    NameTaken(String),
    #[error("container {container:?} asks for {asked}, and namespace {namespace:?} allows at most {most}")]
    OverMaximum { container: String, asked: String, namespace: String, most: String },
    #[error(
        "container {container:?} asks for {asked}, but no card that it could have is known, so that has no \
         size; write a size such as \"8Gi\", or have the operator check the agents or set expectedCards"
    )]
    NoCardKnown { container: String, asked: String },
    #[error("a pod can have shares for {most_tenants} containers, and {most_cards} cards for each")]
    TooMany { most_tenants: usize, most_cards: u64 },
    #[error("only aliquot writes {0}; leave it as aliquot made it, or out of a new pod")]
    Forged(String),
    #[error(
        "{0} would get a card past quotas and limits; ask for a share with the annotation \
         aliquot.dev/memory, and aliquot makes the claim"
    )]
    OwnClaim(String),
    #[error(
        "a pod with a nodeName skips the scheduler, which books its card; remove it, or write nodeSelector: \
         {{kubernetes.io/hostname: {0:?}}}"
    )]
    Unscheduled(String),
    #[error("{0} is fixed when a pod is created; make a new pod")]
    Fixed(String),
    #[error(
        "container {container:?} was admitted with {admitted}, and a pod's booking cannot grow; \
         {asked} needs a new pod"
    )]
    PastBooking { container: String, admitted: String, asked: String },
    #[error("ephemeral container {container:?} {fault}, which would get round the pod's share")]
    Ephemeral { container: String, fault: String },
    #[error("aliquot cannot {step}: {cause}; try again")]
    Unavailable { step: &'static str, cause: String },
}

impl Refusal {
    /// A long value is cut, since the message repeats it.
    pub fn spelling(field: String, value: &str, fault: &str, spelling: impl ToString) -> Self {
        Self::Spelling {
            field,
            value: format!("{value:.64}"),
            fault: fault.into(),
            spelling: spelling.to_string(),
        }
    }
}
