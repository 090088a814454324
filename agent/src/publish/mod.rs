//! Tells the cluster of the node's cards, and puts back whatever something else changes or removes.

mod holds;
mod node;
mod ranks;
mod slices;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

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
/// For the kubelet to register an agent that has just started, whose cards stay on offer meanwhile.
const REGISTERING: Duration = Duration::from_secs(30);

struct Publisher {
    agent: Arc<Agent>,
    node: OwnNode,
    slices: Slices,
    /// Why each card was last said to be left out.
    told: HashMap<Uuid, String>,
    started: Instant,
}

pub async fn keep_published(agent: Arc<Agent>) {
    let node = OwnNode::follow(&agent.client, &agent.options).await;
    let (mut survey, mut pods) = (agent.survey.clone(), agent.pods.cache.clone().filled().await);
    let mut publisher =
        Publisher { slices: Slices::new(&agent), node, agent, told: HashMap::new(), started: Instant::now() };
    crate::driver::first_survey(survey.clone()).await;
    loop {
        let outcome = publisher.publish().await;
        let pause = if outcome.is_ok() { GATHERING } else { RETRY };
        if let Some(fault) = publisher.agent.readiness.set(Check::Publishing, outcome) {
            publisher.warn("AgentNotReady", &format!("aliquot's agent is not ready: {fault}")).await;
        }
        let change = async {
            tokio::select! { _ = survey.changed() => {}, () = pods.changed() => {}, () = publisher.node.changed() => {} }
        };
        // A driver that hangs sends no survey.
        let _ = tokio::time::timeout(5 * RETRY, change).await;
        tokio::time::sleep(pause).await;
    }
}

impl Publisher {
    async fn publish(&mut self) -> Result<()> {
        let (agent, survey) = (self.agent.clone(), self.agent.survey());
        let options = &agent.options;
        let node = self.node.now().with_context(|| format!("there is no node called {:?}", options.node))?;

        agent.must_let_driver_go.store(node.is_paused, Relaxed);

        let (mut offered, mut left_out) = (Vec::new(), Vec::new());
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
            left_out.push(card.uuid);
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
        // Pods on a withdrawn card still count against the totals, and must not keep others off the sound ones.
        let stranded = left_out.into_iter().map(|card| agent.pods.booked_on(card));
        let charged_as = agent.pods.all().iter().map(|pod| pod.charged_as).max().unwrap_or(0);
        let total = cards.iter().map(|card| as_charged(card, charged_as)).chain(stranded).sum();
        self.node
            .publish(&node, &cards, obstacle.is_none().then_some(total))
            .await
            .context("cannot write to the node's status")?;
        obstacle.map_or(allotted, Err)
    }

    /// Fails with the reason why no card can be offered.
    async fn find_obstacle(&mut self, survey: &Survey, node: &node::Digest) -> Result<()> {
        ensure!(!survey.is_stale(), "NVML has stopped answering");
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
        let unregistered =
            self.agent.readiness.fault(Check::Kubelet).filter(|_| self.started.elapsed() > REGISTERING);
        self.agent
            .readiness
            .fault(Check::Toolkit)
            .or(unregistered)
            .map_or(Ok(()), |fault| Err(anyhow!(fault)))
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

/// A percentage is charged as that of the largest card in the pod's reach. While such a pod is here, smaller
/// cards count as that large, or the node's total would run out with its cards half empty.
fn as_charged(card: &Card, largest_mib: u64) -> Room {
    let memory_mib =
        card.room.memory_mib.saturating_mul(largest_mib.max(card.usable_mib)) / card.usable_mib.max(1);
    Room { memory_mib, ..card.room }
}
