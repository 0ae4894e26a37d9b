//! How other threads reach the engine thread.

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::api::{Gateway, Overloaded, Place, Places, Reloaded, Responder};
use crate::engine::Input;
use crate::limits::OPERATOR_CLIENTS;
use crate::local;
use crate::model::{Ask, PluginConfig, PluginName, Task, WaitOptions};

pub enum Message {
    Input(Input),
    Ask(Ask, WaitOptions, Client),
    Reload(Reloaded),
    /// The config was read again.
    Configured(Vec<PluginConfig>),
    /// With the handshake that waited for it.
    LocalStarted(PluginName, local::Server, Task),
    Stop,
}

/// Someone who waits for an answer, and holds one of a limited number of places.
pub struct Client {
    pub respond: Responder,
    _place: Place,
}

/// Sending never blocks. The queue is bounded by its senders: clients by their places, and news by the tasks out.
#[derive(Clone)]
pub struct Inbox {
    sender: Sender<Message>,
    clients: Places,
    most_clients: usize,
}

impl Inbox {
    pub fn new(most_clients: usize) -> (Self, Receiver<Message>) {
        let (sender, receiver) = unbounded();
        (Self { sender, clients: Places::default(), most_clients }, receiver)
    }

    pub fn send(&self, message: Message) {
        let _unless_the_agent_has_stopped = self.sender.send(message);
    }

    pub fn tell(&self, input: Input) {
        self.send(Message::Input(input));
    }
}

impl Gateway for Inbox {
    fn submit(&self, ask: Ask, wait_options: WaitOptions, respond: Responder) -> Result<(), Overloaded> {
        // A crowd that waits for a stuck plugin must not keep out whoever comes to look, or to power off.
        let extra = if matches!(ask, Ask::Glance | Ask::Read | Ask::Shutdown | Ask::ForceShutdown) {
            OPERATOR_CLIENTS
        } else {
            0
        };
        let place = self.clients.take(self.most_clients + extra)?;
        self.send(Message::Ask(ask, wait_options, Client { respond, _place: place }));
        Ok(())
    }

    fn reload(&self, then: Reloaded) -> Result<(), Overloaded> {
        let place = self.clients.take(self.most_clients)?;
        self.send(Message::Reload(Box::new(move |read| {
            drop(place);
            then(read);
        })));
        Ok(())
    }

    fn secrets_changed(&self) {
        self.tell(Input::SecretsChanged);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::limits::WAITING_CLIENTS;

    #[test]
    fn a_full_house_refuses_work_but_still_shows_its_status() {
        let (inbox, messages) = Inbox::new(WAITING_CLIENTS);
        let submit =
            |ask| inbox.submit(ask, WaitOptions { timeout: Duration::ZERO, until_done: true }, Box::new(|_, _| ()));
        let admitted = (0..WAITING_CLIENTS + 500).filter(|_| submit(Ask::Await(Vec::new())).is_ok()).count();
        assert_eq!((admitted, submit(Ask::Glance)), (WAITING_CLIENTS, Ok(())));
        messages.try_iter().take(2).for_each(drop);
        assert_eq!([(); 2].map(|()| submit(Ask::Await(Vec::new()))), [Ok(()), Err(Overloaded)]);
    }
}
