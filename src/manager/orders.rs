//! Gives controller calls to nodes, takes them back, and reads what came of them.

use std::time::Duration;

use super::Manager;
use crate::model::{Effect, Errand, Feature, Id, Life, Name, Order, OrderProgress, Reply, Trouble, Unknown};

/// What a sender has said about an order, or what must be assumed of one that has fallen silent.
pub struct Tidings {
    pub errand: Errand,
    pub effect: Effect,
    pub reply: Option<Reply>,
    pub refusal: Option<Trouble>,
}

/// A call that should be made, and the capability that its sender's controller needs for it.
pub type Wanted = (Errand, Option<Feature>);

impl Manager {
    /// Removes the orders whose senders will make no further call.
    pub(super) fn collect_orders(&mut self, subject: Id, life: &mut Life) -> Vec<Tidings> {
        let (mut tidings, retries) = (Vec::new(), life.retries);
        life.orders.retain(|order| {
            let report = self.catalog.report(subject, &order.sender).cloned();
            let is_news = report.as_ref().is_some_and(|report| report.retries == retries);
            let said = report.as_ref().and_then(|report| report.order(order.id));
            let mut news = Tidings {
                errand: order.errand.clone(),
                effect: said.map_or(Effect::None, |said| said.effect),
                reply: None,
                refusal: None,
            };
            let mut ended = match said.map(|said| &said.progress) {
                Some(OrderProgress::Done(reply)) => {
                    news.reply = Some(reply.clone());
                    reply.is_final()
                }
                Some(OrderProgress::Refused(trouble)) => {
                    news.refusal = (is_news && !order.withdrawn).then(|| trouble.clone());
                    false
                }
                Some(OrderProgress::Stopped) => true,
                None => false,
            };
            if !ended && self.has_lapsed(subject, order) {
                news.effect = Effect::Unknown;
                ended = true;
            }
            tidings.push(news);
            !ended
        });
        tidings
    }

    /// Whether a sender that has not said so can be taken to have stopped.
    fn has_lapsed(&mut self, subject: Id, order: &Order) -> bool {
        let is_removed = self.catalog.node(&order.sender).is_none() && self.catalog.presence(&order.sender).is_none();
        if is_removed || self.catalog.is_fenced(&order.sender) {
            return true;
        }
        let Some(missed) = self.missed.get(&order.sender).filter(|_| order.withdrawn) else { return false };
        // A node starts no call once its lease may have lapsed, so its last one ends within the timeout.
        let over = missed.saturating_add(Duration::from_millis(order.timeout_ms));
        if self.now < over {
            self.timers.set(subject, over);
        } else {
            self.presumed_silent.insert(order.sender.clone());
        }
        self.now >= over
    }

    /// Makes the orders match the calls that are wanted, as far as that is safe yet.
    pub(super) fn place_orders(&mut self, plugin: &Name, life: &mut Life, wanted: &[Wanted]) {
        let home = life.home.as_ref();
        for order in life.orders.iter_mut().filter(|order| !order.withdrawn) {
            order.withdrawn = match wanted.iter().find(|(errand, _)| *errand == order.errand) {
                Some((_, feature)) => {
                    let best = self.catalog.controller(plugin, home, *feature, &order.sender);
                    best.is_some_and(|best| best != order.sender)
                }
                None => true,
            };
        }
        for (errand, feature) in wanted {
            // The same call may be repeated behind a silent sender's back. The opposite one may not.
            let in_the_way = |order: &Order| {
                let is_active = !order.withdrawn || self.catalog.presence(&order.sender).is_some();
                order.errand.conflicts_with(errand) || (order.errand == *errand && is_active)
            };
            if life.orders.iter().any(in_the_way) {
                continue;
            }
            let Some(sender) = self.catalog.controller(plugin, home, *feature, &self.node) else { continue };
            let timeout = self.catalog.instance(&sender, plugin).map_or(Duration::ZERO, |status| status.timeout);
            life.orders.push(Order {
                id: self.random.id(),
                errand: errand.clone(),
                sender,
                timeout_ms: u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX),
                withdrawn: false,
                unknown: Unknown::new(),
            });
        }
    }
}
