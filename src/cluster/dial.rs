//! Makes gRPC channels to etcd members, in the clear or with mutual TLS.

use std::net::SocketAddr;
use std::sync::Arc;

use grpcio::{ChannelBuilder, Environment};

use self::tls::Credentials;
use super::etcd::EtcdMember;
use super::login::Login;
use crate::config::{LoginConfig, TlsConfig};
use crate::limits;

pub struct Dialer {
    env: Arc<Environment>,
    credentials: Option<Credentials>,
    login: Option<Arc<Login>>,
}

impl Dialer {
    pub fn new(env: Arc<Environment>, tls: Option<&TlsConfig>, login: Option<&LoginConfig>) -> Result<Self, String> {
        let credentials = tls.map(Credentials::read).transpose()?;
        let login = login.map(Login::new).transpose()?.map(Arc::new);
        Ok(Self { env, credentials, login })
    }

    pub fn is_secure(&self) -> bool {
        self.credentials.is_some()
    }

    /// The connection is made by the first call.
    pub fn dial(&self, address: &str) -> EtcdMember {
        let mut builder = ChannelBuilder::new(self.env.clone())
            .enable_http_proxy(false)
            // A transaction is sent once.
            .enable_retry(false)
            // Otherwise a new channel would inherit the dead connection of the one it replaces, or its backoff.
            .use_local_subchannel_pool(true)
            .max_receive_message_len(limits::ETCD_ANSWER_BYTES)
            .http2_bdp_probe(false);
        if let Some(credentials) = &self.credentials {
            builder = credentials.secure(builder);
        }
        // With the scheme spelt out, a host called `unix` is still a host.
        let target = match address.parse() {
            Ok(SocketAddr::V4(_)) => format!("ipv4:{address}"),
            Ok(SocketAddr::V6(_)) => format!("ipv6:{address}"),
            Err(_) => format!("dns:///{address}"),
        };
        EtcdMember::new(address.to_owned(), builder.connect(&target), self.login.clone())
    }
}

#[cfg(feature = "tls")]
mod tls {
    use std::path::Path;

    use grpcio::{ChannelBuilder, ChannelCredentialsBuilder};
    use zeroize::Zeroizing;

    use crate::cluster::seal::read_key_file;
    use crate::config::TlsConfig;
    use crate::limits;

    pub struct Credentials {
        authority: Zeroizing<Vec<u8>>,
        certificate: Zeroizing<Vec<u8>>,
        key: Zeroizing<Vec<u8>>,
    }

    impl Credentials {
        pub fn read(config: &TlsConfig) -> Result<Self, String> {
            Ok(Self {
                authority: pem(&config.ca_file, "CERTIFICATE")?,
                certificate: pem(&config.cert_file, "CERTIFICATE")?,
                key: pem(&config.key_file, "PRIVATE KEY")?,
            })
        }

        pub fn secure(&self, builder: ChannelBuilder) -> ChannelBuilder {
            let trusting = ChannelCredentialsBuilder::new().root_cert(self.authority.to_vec());
            builder.set_credentials(trusting.cert(self.certificate.to_vec(), self.key.to_vec()).build())
        }
    }

    fn pem(path: &Path, label: &str) -> Result<Zeroizing<Vec<u8>>, String> {
        let (bytes, _) = read_key_file(path, limits::PEM_BYTES)?;
        let text = str::from_utf8(&bytes).unwrap_or_default().trim_start_matches('\u{feff}');
        // grpcio panics on a NUL.
        if text.contains('\0') || !text.contains(&format!("{label}-----")) || text.contains("ENCRYPTED") {
            return Err(format!("{path:?} holds no {label}: cluster.tls takes PEM files without a passphrase"));
        }
        Ok(Zeroizing::new(text.as_bytes().to_vec()))
    }
}

#[cfg(not(feature = "tls"))]
mod tls {
    use grpcio::ChannelBuilder;

    use crate::config::TlsConfig;

    pub enum Credentials {}

    impl Credentials {
        pub fn read(_: &TlsConfig) -> Result<Self, String> {
            Err("the config asks for TLS to etcd, which this build lacks: build berth with `--features tls`".into())
        }

        pub fn secure(&self, _: ChannelBuilder) -> ChannelBuilder {
            match *self {}
        }
    }
}
