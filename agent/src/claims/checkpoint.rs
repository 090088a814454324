//! What is remembered of a prepared claim, format version 1.

use std::collections::BTreeMap;

use aliquot_cluster::json::{items, string};
use aliquot_cluster::{Booking, Card, Room, Tenant, names};
use aliquot_share::policy::Policy;
use aliquot_share::{Bytes, Share, Uuid};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cdi;
use crate::driver::Survey;
use crate::pods::Allotment;

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    version: u32,
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub pod_uid: String,
    /// The version of the library. A pod keeps it for life, since its containers have the folder mounted.
    pub library: String,
    pub booking: Booking,
    /// In the order of the pod's slots.
    pub cards: Vec<Slot>,
    /// The answer to the kubelet.
    pub grants: Vec<Grant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slot {
    pub uuid: Uuid,
    pub usable_mib: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub request: String,
    pub pool: String,
    pub device: String,
    pub share_id: Option<String>,
    /// For a request that a container names. It brings all that container's cards.
    pub cdi_device: Option<String>,
}

/// Whether a name from outside is safe as one part of a path.
pub fn is_plain(name: &str) -> bool {
    (1..=63).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// A tenant's memory cap on a card: its present share, and never more than it was admitted with.
pub fn cap(tenant: &Tenant, present: Share, usable_mib: u64) -> Bytes {
    let card = Card { usable_mib, ..Card::default() };
    Bytes::from_mib(card.mib_for(present.memory).min(card.mib_for(tenant.share.memory)))
}

impl Checkpoint {
    /// The claim's parameters are believed only as far as the scheduler has booked room for them.
    pub fn from_claim(claim: &Value, survey: &Survey, library: &str) -> Result<Self> {
        let Allotment { claim_uid: uid, cards } = Allotment::of(claim);
        ensure!(
            Room::allocated(claim).next().is_some(),
            "the claim has been allocated none of aliquot's cards"
        );
        let mut settings =
            items(&claim["status"]["allocation"]["devices"]["config"]).iter().map(|it| &it["opaque"]);
        let ours = settings.rfind(|it| it["driver"] == names::DRIVER).context(
            "aliquot's webhook did not make this claim; ask for a share with the annotation aliquot.dev/memory",
        )?;
        let booking = Booking::from_json(&ours["parameters"])
            .map_err(anyhow::Error::msg)
            .context("cannot read the claim's shares")?;
        let [pod] = items(&claim["status"]["reservedFor"]) else { bail!("a share is for exactly one pod") };
        ensure!(
            Room::allocated(claim).all(|(it, _)| it["adminAccess"] != true),
            "a share has no admin access"
        );
        let names = booking.tenants.iter().map(|tenant| &tenant.container);
        ensure!(
            names.chain([&uid]).all(|name| is_plain(name)),
            "the claim has a name that no container could have"
        );
        ensure!(
            booking.slots() == cards.len() as u64 && !cards.is_empty(),
            "the claim's cards are not its shares'"
        );

        let mut slots = Vec::new();
        for (slot, &(uuid, booked)) in (0..).zip(&cards) {
            let found = survey.card(uuid).with_context(|| format!("this node has no card {uuid}"))?;
            // A new driver may keep a little less or more than the one under which the room was booked.
            let fits =
                |usable_mib| booked.covers(booking.room_on(slot, &Card { usable_mib, ..Card::default() }));
            let usable_mib = (found.usable.mib() * 9 / 10..=found.usable.mib()).rfind(|&usable| fits(usable));
            slots.push(Slot {
                uuid,
                usable_mib: usable_mib.context("the claim's shares are more than it has booked")?,
            });
        }

        let grant = |(result, _): (&Value, Room)| {
            let request = string(&result["request"]).split('/').next().unwrap_or_default();
            let tenant =
                (0..).zip(&booking.tenants).find(|(index, _)| names::tenant_request(*index) == request);
            Grant {
                request: request.to_owned(),
                pool: string(&result["pool"]).to_owned(),
                device: string(&result["device"]).to_owned(),
                share_id: result["shareID"].as_str().map(str::to_owned),
                cdi_device: tenant.map(|(_, tenant)| cdi::device_id(&uid, &tenant.container)),
            }
        };
        Ok(Self {
            version: VERSION,
            grants: Room::allocated(claim).map(grant).collect(),
            namespace: string(&claim["metadata"]["namespace"]).to_owned(),
            name: string(&claim["metadata"]["name"]).to_owned(),
            pod_uid: string(&pod["uid"]).to_owned(),
            library: library.to_owned(),
            cards: slots,
            uid,
            booking,
        })
    }

    pub fn decode(text: &[u8]) -> Result<Self> {
        let stored: Value = serde_json::from_slice(text)?;
        ensure!(
            stored["version"] == VERSION,
            "it has version {}, and this agent reads {VERSION}",
            stored["version"]
        );
        Ok(serde_json::from_value(stored)?)
    }

    pub fn cards_of(&self, tenant: &Tenant) -> impl Iterator<Item = &Slot> {
        self.cards.iter().skip(tenant.first_slot as usize).take(tenant.cards as usize)
    }

    /// The policy for a tenant's present share. It names the tenant's cards, and so denies all others.
    pub fn policy(&self, tenant: &Tenant, present: Share) -> Policy {
        let cards = self.cards_of(tenant).map(|slot| (slot.uuid, cap(tenant, present, slot.usable_mib)));
        let cores = present.cores.into_iter().chain(tenant.share.cores).min();
        Policy {
            share: Share { memory: None, cores, ..tenant.share },
            cards: Some(BTreeMap::from_iter(cards)),
        }
    }
}
