//! Tells the cluster of the node's cards, and puts back whatever something else changes or removes.

mod holds;
mod node;
mod ranks;
mod slices;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::{Card, Mode, Room, api};
use aliquot_share::Uuid;
use anyhow::{Context, Result, anyhow, bail, ensure};

use self::node::OwnNode;
use self::slices::Slices;
use crate::Agent;
use crate::driver::{Condition, Found, Survey};
use crate::options::Options;
use crate::readiness::Check;

/// Changes that come together are published together.
const GATHERING: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);

struct Publisher {
    agent: Arc<Agent>,
    node: OwnNode,
    slices: Slices,
    /// Why each card was last said to be left out.
    told: HashMap<Uuid, String>,
}

pub async fn keep_published(agent: Arc<Agent>) {
    let node = OwnNode::follow(&agent.client, &agent.options).await;
    let (mut survey, mut pods) = (agent.survey.clone(), agent.pods.cache.clone().filled().await);
    let mut publisher = Publisher { slices: Slices::new(&agent), node, agent, told: HashMap::new() };
    let _ = survey.wait_for(|survey| survey.driver.is_some()).await;
    loop {
        let outcome = publisher.publish().await;
        let pause = if outcome.is_ok() { GATHERING } else { RETRY };
        if let Some(fault) = publisher.agent.readiness.set(Check::Publishing, outcome) {
            publisher.warn("AgentNotReady", &format!("aliquot's agent is not ready: {fault}")).await;
        }
        tokio::select! { _ = survey.changed() => {}, () = pods.changed() => {}, () = publisher.node.changed() => {} }
        tokio::time::sleep(pause).await;
    }
}

impl Publisher {
    async fn publish(&mut self) -> Result<()> {
        let (agent, survey) = (self.agent.clone(), self.agent.survey());
        let options = &agent.options;
        let node = self.node.now().with_context(|| format!("there is no node called {:?}", options.node))?;

        let mut offered = Vec::new();
        for card in &survey.cards {
            let reason = match &card.condition {
                Condition::Failed(cause) => format!("is withdrawn: {cause}"),
                Condition::Mig => "is in MIG mode, and is left alone".into(),
                Condition::Healthy if node.cordoned.contains(&card.uuid) => "is cordoned".into(),
                Condition::Healthy => {
                    self.told.remove(&card.uuid);
                    offered.push((card, offer(card, options)));
                    continue;
                }
            };
            if self.told.insert(card.uuid, reason.clone()).as_ref() != Some(&reason) {
                self.warn("CardLeftOut", &format!("card {} ({}) {reason}", card.place.index, card.uuid))
                    .await;
            }
        }

        let obstacle = self.find_obstacle(&survey, &node).await.err();
        if obstacle.is_some() {
            offered.clear();
        }
        let allotted = agent.pods.update_allotments(&agent.client).await;
        self.slices.publish(&node, &survey, &offered).await.context("cannot publish the cards")?;
        // A kubelet that starts while the totals are zero turns running pods away, so a passing fault leaves them.
        let cards = Vec::from_iter(offered.into_iter().map(|(_, card)| card));
        self.node
            .publish(&node, &cards, obstacle.is_none())
            .await
            .context("cannot write to the node's status")?;
        obstacle.map_or(allotted, Err)
    }

    /// Fails with the reason why no card can be offered.
    async fn find_obstacle(&mut self, survey: &Survey, node: &node::Digest) -> Result<()> {
        survey.driver.clone().transpose().map_err(|cause| anyhow!(cause))?;
        ensure!(!survey.cards.is_empty(), "NVML finds no card on this node");
        let options = &self.agent.options;
        if options.mode == Mode::Attach {
            return Ok(());
        }
        self.slices.check_cluster(node).await?;
        if let Some(rival) = self.slices.rival(survey) {
            bail!("the DRA driver {rival} hands out the same cards; turn its GPUs off on this node");
        }
        let shares_cards = survey.cards.iter().any(|card| card.condition != Condition::Mig);
        if let Some(resource) = node.rival_resource.as_ref().filter(|_| shares_cards) {
            bail!(
                "a device plugin hands out the same cards as {resource}; remove it from this node, or use attach mode"
            );
        }
        self.agent.readiness.fault(Check::Toolkit).map_or(Ok(()), |fault| Err(anyhow!(fault)))
    }

    async fn warn(&self, reason: &str, message: &str) {
        // As the kubelet does, so that `kubectl describe node` finds it.
        let name = &self.agent.options.node;
        api::warn(
            &self.agent.client,
            api::Subject { kind: "Node", namespace: None, name, uid: name },
            reason,
            message,
        )
        .await;
    }
}

fn offer(card: &Found, options: &Options) -> Card {
    // Once memory is promised twice, the driver's small part of it is beside the point, and 1.5 times
    // 16Gi holds three shares of 8Gi.
    let basis = if options.memory_ratio > 1.0 { card.total } else { card.usable };
    let room = Room {
        memory_mib: (basis.mib() as f64 * options.memory_ratio) as u64,
        cores: (100.0 * options.cores_ratio).round() as u64,
        seats: options.pods_per_card,
    };
    Card { uuid: card.uuid.to_string(), model: card.model.clone(), usable_mib: card.usable.mib(), room }
}
