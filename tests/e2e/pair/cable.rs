//! One head's way to etcd. While it is pulled, nothing passes and nobody gets an error.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

pub struct Cable {
    pub address: String,
    is_pulled: Arc<AtomicBool>,
}

impl Cable {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cable = Self { address: listener.local_addr().unwrap().to_string(), is_pulled: Arc::default() };
        let (target, is_pulled) = (target.to_owned(), Arc::clone(&cable.is_pulled));
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                carry(near.try_clone().unwrap(), far.try_clone().unwrap(), Arc::clone(&is_pulled));
                carry(far, near, Arc::clone(&is_pulled));
            }
        });
        cable
    }

    pub fn pull(&self) {
        self.is_pulled.store(true, SeqCst);
    }

    pub fn plug_in(&self) {
        self.is_pulled.store(false, SeqCst);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_pulled: Arc<AtomicBool>) {
    let _ = to.set_nodelay(true);
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            while is_pulled.load(SeqCst) {
                thread::sleep(Duration::from_millis(20));
            }
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
