//! Finds the plugin that can answer a query, on this node or another.

use super::Engine;
use super::clients::{Asker, Stage};
use crate::manager::{Catalog, lacks, no_such_volume};
use crate::model::{
    Answer, Call, Cause, ClaimState, ExternalId, Feature, Id, Intent, Lifecycle, MountOptions, Name, PluginCall, Query,
    Refusal, Reply, SecretRefs, Volume,
};

enum Route {
    /// In turn with the other calls on this volume or snapshot.
    Here(Option<Id>, Box<PluginCall>),
    Peer(Name),
    /// With what it waits for.
    Later(String),
}

/// A query as a call to a controller.
struct Inquiry<'a> {
    plugin: &'a Name,
    subject: Option<(Id, &'a Lifecycle)>,
    feature: Feature,
    needed_to: &'static str,
    call: Call,
    secrets: SecretRefs,
}

impl Engine {
    pub(super) fn route_queries(&mut self) {
        let routing = self.clients.waiting.iter().filter_map(|(number, client)| match &client.stage {
            Stage::Routing(query) => Some((*number, query.clone(), self.route(query, client.asker))),
            _ => None,
        });
        for (number, query, route) in routing.collect::<Vec<_>>() {
            let stage = match route {
                Ok(Route::Here(subject, call)) => {
                    self.node.ask(number, subject, *call);
                    Stage::Asked(query)
                }
                Ok(Route::Peer(peer)) => {
                    self.role.ask_peer(number, peer, (*query).clone());
                    Stage::Asked(query)
                }
                Ok(Route::Later(_)) => continue,
                Err(refusal) => Stage::finished(Answer::Refused(refusal)),
            };
            self.clients.waiting.entry(number).and_modify(|client| client.stage = stage);
        }
    }

    pub(super) fn handle_findings(&mut self) {
        for (number, outcome) in self.node.take_answers() {
            let Some(client) = self.clients.waiting.get_mut(&number) else { continue };
            let Stage::Asked(query) = &client.stage else { continue };
            client.stage = match outcome {
                Ok(Reply::Found(finding)) => Stage::finished(Answer::Found(*finding)),
                Ok(_) => Stage::finished(Answer::Refused("the plugin's answer does not fit the question".into())),
                Err(failure) if failure.cause == Cause::Disconnected => Stage::Routing(query.clone()),
                Err(failure) => Stage::finished(Answer::Refused(failure.to_string())),
            };
        }
    }

    pub(super) fn why_unrouted(&self, query: &Query, asker: Asker) -> String {
        match self.route(query, asker) {
            Ok(Route::Later(why)) | Err(why) => why,
            Ok(_) => "waiting for the plugin".into(),
        }
    }

    fn route(&self, query: &Query, asker: Asker) -> Result<Route, Refusal> {
        let (catalog, here) = (self.role.catalog(), &self.identity.node);
        let route = match query {
            Query::Usage(name) => self.route_usage(volume(catalog, name)?)?,
            _ => match inquiry(catalog, query)? {
                Some(inquiry) => inquiry.route(catalog, here)?,
                None => Route::Later("waiting for it to be created".into()),
            },
        };
        Ok(match (route, asker) {
            (Route::Peer(_), Asker::Peer(_)) => Route::Later(format!("node {here} can no longer answer that")),
            (route, _) => route,
        })
    }

    fn route_usage(&self, volume: &Volume) -> Result<Route, Refusal> {
        let (catalog, here) = (self.role.catalog(), &self.identity.node);
        let (name, plugin) = (&volume.name, &volume.spec.plugin);
        if catalog
            .profile_for(plugin, &volume.lifecycle)
            .is_some_and(|it| it.node.is_some() && !it.node_has(Feature::Stats))
        {
            return Err(lacks(plugin, Feature::Stats, "tell how full a volume is"));
        }
        let claims = || volume.claims.iter().filter(|claim| claim.intent != Intent::Release);
        let up = || claims().filter(|it| catalog.claim_state(volume, it) != ClaimState::Pending).map(|it| &it.node);
        let waiting = || {
            let hindrance = catalog.hindrance(plugin, &volume.lifecycle, &mut claims().map(|claim| &claim.node));
            Route::Later(hindrance.unwrap_or_else(|| format!("waiting for volume {name} to be mounted")))
        };
        match (up().find(|node| *node == here).or_else(|| up().next()), self.node.stats_call(volume.id)) {
            (Some(node), _) if node != here => Ok(Route::Peer(node.clone())),
            (Some(_), Some(call)) => Ok(Route::Here(Some(volume.id), Box::new(call))),
            (Some(_), None) if catalog.plugin_info(here, plugin).is_none() => Ok(waiting()),
            (Some(_), None) => Err(format!("volume {name} has no working mount; `berth status` says why")),
            (None, _) if claims().next().is_some() => Ok(waiting()),
            (None, _) => Err(format!("volume {name} is not mounted, and only a mount can be measured; mount it first")),
        }
    }
}

impl Inquiry<'_> {
    fn route(self, catalog: &Catalog, here: &Name) -> Result<Route, Refusal> {
        let plugin = self.plugin;
        let unowned;
        let lifecycle = match self.subject {
            Some((_, lifecycle)) => lifecycle,
            None => {
                unowned = Lifecycle::new(String::new(), catalog.home_for(plugin, here)?);
                &unowned
            }
        };
        if let Some(profile) = catalog.profile_for(plugin, lifecycle) {
            profile.require(plugin, self.feature, self.needed_to)?;
        }
        Ok(match catalog.controller(plugin, lifecycle.home.as_ref(), Some(self.feature), here) {
            Some(node) if node == *here => {
                let (plugin, mount) = (plugin.clone(), MountOptions::default());
                let call = PluginCall { plugin, call: self.call, secrets: self.secrets, mount, send_by: None };
                Route::Here(self.subject.map(|(id, _)| id), Box::new(call))
            }
            Some(node) => Route::Peer(node),
            None => Route::Later(catalog.hindrance(plugin, lifecycle, &mut std::iter::empty()).unwrap_or_default()),
        })
    }
}

fn volume<'a>(catalog: &'a Catalog, name: &Name) -> Result<&'a Volume, Refusal> {
    catalog.volume_named(name).map(|volume| &**volume).ok_or_else(|| no_such_volume(name))
}

/// `None` while it is still being created.
fn external_id(id: Option<&ExternalId>, name: &Name, lifecycle: &Lifecycle) -> Result<Option<ExternalId>, Refusal> {
    match (id, &lifecycle.failure) {
        (None, Some(retry_status)) => Err(format!("{name} was never created: {}", retry_status.failure)),
        (id, _) => Ok(id.cloned()),
    }
}

/// `None` while the plugin has no id for what the query is about.
fn inquiry<'a>(catalog: &'a Catalog, query: &'a Query) -> Result<Option<Inquiry<'a>>, Refusal> {
    let about = |plugin, feature, needed_to, call| Inquiry {
        plugin,
        subject: None,
        feature,
        needed_to,
        call,
        secrets: SecretRefs::new(),
    };
    Ok(match query {
        Query::Usage(name) | Query::Volume(name) => {
            let volume = volume(catalog, name)?;
            external_id(volume.external_id(), name, &volume.lifecycle)?.map(|id| Inquiry {
                subject: Some((volume.id, &volume.lifecycle)),
                ..about(&volume.spec.plugin, Feature::GetVolume, "describe a volume", Call::GetVolume { id })
            })
        }
        Query::Snapshot(name) => {
            let missing = || format!("there is no snapshot {name}; `berth snapshot ls` lists them");
            let snapshot = catalog.snapshot_named(name.as_str()).ok_or_else(missing)?;
            external_id(snapshot.external_id(), name, &snapshot.lifecycle)?.map(|id| {
                let (feature, call) = match snapshot.is_group {
                    true => (Feature::GroupSnapshot, Call::GetGroupSnapshot { id, members: snapshot.member_ids() }),
                    false => (Feature::GetSnapshot, Call::GetSnapshot { id }),
                };
                Inquiry {
                    subject: Some((snapshot.id, &snapshot.lifecycle)),
                    secrets: snapshot.secrets.clone(),
                    ..about(&snapshot.plugin, feature, "describe a snapshot", call)
                }
            })
        }
        Query::Volumes { plugin, page } => {
            Some(about(plugin, Feature::ListVolumes, "list its volumes", Call::ListVolumes { page: page.clone() }))
        }
        Query::Snapshots { plugin, page, volume: of, secrets } => {
            let source = match of.as_ref().map(|name| volume(catalog, name)).transpose()? {
                Some(of) if of.spec.plugin != *plugin => {
                    return Err(format!("volume {} is on plugin {}, not on {plugin}", of.name, of.spec.plugin));
                }
                Some(of) => external_id(of.external_id(), &of.name, &of.lifecycle)?.map(Some),
                None => Some(None),
            };
            source.map(|source| {
                let call = Call::ListSnapshots { page: page.clone(), source };
                Inquiry {
                    secrets: secrets.clone(),
                    ..about(plugin, Feature::ListSnapshots, "list its snapshots", call)
                }
            })
        }
        Query::Capacity { plugin, params, topology } => {
            let call = Call::GetCapacity { params: params.clone(), topology: topology.clone() };
            Some(about(plugin, Feature::GetCapacity, "tell its capacity", call))
        }
    })
}
