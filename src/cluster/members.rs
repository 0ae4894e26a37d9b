//! Asks each configured address of etcd whether it still answers, and etcd who its voting members are.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use super::etcd::{self, EtcdMember};
use super::shared::Shared;
use crate::model::{EtcdHealth, FromEtcd, Voter};
use crate::proto::etcd::{Member, RangeRequest};

/// One configured address.
struct Endpoint {
    connection: EtcdMember,
    /// The member that has answered there.
    member: Option<u64>,
    failure: Option<String>,
}

pub fn run(link: &Shared, interval: Duration) {
    let endpoint = |address: &String| Endpoint { connection: link.route.dial(address), member: None, failure: None };
    let mut endpoints: Vec<Endpoint> = link.route.addresses().iter().map(endpoint).collect();
    let (mut members, mut local, mut told) = (Vec::new(), None, EtcdHealth::default());
    while link.route.next().is_some() {
        let next_round = Instant::now() + interval;
        // An etcd that is away altogether is a fault of the route's.
        if let Ok(visit) = link.route.proven(next_round) {
            endpoints.iter_mut().for_each(|endpoint| endpoint.check(link));
            if let Some(listed) = visit.members(link.route.timeout).ok().filter(|listed| *listed != members) {
                local = local_member(&listed);
                members = listed;
            }
            let health = sum_up(&endpoints, &members, local);
            if health != told {
                told = health.clone();
                (link.sink)(FromEtcd::Health(health));
            }
        }
        link.route.sleep_until(next_round);
    }
}

impl Endpoint {
    /// A second try has a new connection, so that one broken stream is not taken for a dead member.
    fn check(&mut self, link: &Shared) {
        let answer = self.ask(link).or_else(|_| {
            self.connection = link.route.dial(&self.connection.address);
            self.ask(link)
        });
        self.member = answer.as_ref().ok().copied().or(self.member);
        // The first reason stands, since others that follow would each be news.
        self.failure = answer.err().map(|error| self.failure.take().unwrap_or(error.reason));
    }

    fn ask(&self, link: &Shared) -> etcd::Result<u64> {
        let key = link.keyspace.liveness_probe();
        let request = RangeRequest { key, serializable: true, count_only: true, ..Default::default() };
        Ok(self.connection.range(&request, link.route.timeout)?.header.member_id)
    }
}

fn sum_up(endpoints: &[Endpoint], members: &[Member], local: Option<u64>) -> EtcdHealth {
    let silent = endpoints.iter().filter_map(|it| Some((it.connection.address.clone(), it.failure.clone()?)));
    let has_answered = |id| endpoints.iter().any(|it| it.member == Some(id) && it.failure.is_none());
    let is_configured = |id| endpoints.iter().any(|it| it.member == Some(id));
    // A member that no address leads to is taken to work, unless it may be behind one that has never answered.
    let all_are_known = endpoints.iter().all(|it| it.member.is_some());
    let voters = members.iter().filter(|member| !member.is_learner).map(|member| Voter {
        name: member.name.clone(),
        answers: has_answered(member.id) || (all_are_known && !is_configured(member.id)),
        is_here: local == Some(member.id),
    });
    EtcdHealth { silent: silent.collect(), voters: voters.collect() }
}

/// The one member whose peers reach it at an address of this machine. With `ip_nonlocal_bind` all seem to, and none is.
fn local_member(members: &[Member]) -> Option<u64> {
    // Binding sends nothing.
    let is_ours = |address: IpAddr| !address.is_loopback() && UdpSocket::bind((address, 0)).is_ok();
    let is_here = |url: &String| {
        let addresses = url.split_once("://").and_then(|(_, authority)| authority.to_socket_addrs().ok());
        addresses.into_iter().flatten().any(|address| is_ours(address.ip()))
    };
    let mut here = members.iter().filter(|member| member.peer_urls.iter().any(is_here));
    here.next().filter(|_| here.next().is_none()).map(|member| member.id)
}
