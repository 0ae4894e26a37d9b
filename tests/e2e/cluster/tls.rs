//! Mutual TLS to etcd.

use super::*;

/// A throwaway authority, and a certificate and key that serve both etcd and its clients.
pub struct Certificates(PathBuf);

impl Certificates {
    pub fn make(dir: &Path, servers: &[&str]) -> Self {
        fs::create_dir(dir).unwrap();
        let signed = format!(
            "-subj /CN=berth -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem \
             -addext basicConstraints=CA:false -addext subjectAltName=IP:{}",
            servers.join(",IP:")
        );
        for arguments in ["-subj /CN=authority -keyout ca-key.pem -out ca.pem", &signed] {
            let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(' ');
            let made =
                Command::new("openssl").args(common).args(arguments.split_whitespace()).current_dir(dir).output();
            assert!(made.as_ref().is_ok_and(|made| made.status.success()), "{made:?}");
        }
        Self(dir.into())
    }

    pub fn serve(&self, etcd: &mut Command) {
        etcd.arg("--client-cert-auth");
        for (flag, file) in [("--trusted-ca-file", "ca.pem"), ("--cert-file", "cert.pem"), ("--key-file", "key.pem")] {
            etcd.arg(flag).arg(self.0.join(file));
        }
    }

    pub fn present(&self, agent: &mut Agent) {
        for (key, file) in [("ca_file", "ca.pem"), ("cert_file", "cert.pem"), ("key_file", "key.pem")] {
            agent.set("cluster", key, self.0.join(file));
        }
    }
}

#[cfg(feature = "tls")]
#[test]
fn status_names_the_file_that_keeps_a_node_out() {
    isolated(|rig| {
        if !has_etcd() {
            return;
        }
        let [ours, theirs] = ["ours", "theirs"].map(|name| Certificates::make(&rig.root.join(name), &["127.0.0.1"]));
        let url = "https://127.0.0.1:2379";
        let mut command = crate::etcd::command(0, &["127.0.0.1:2380".into()], url, &rig.root.join("etcd"));
        ours.serve(&mut command);
        let mut etcd = command.spawn().unwrap();
        let start = |name: &str, foreign: &[(&str, &str)]| {
            let mut agent = rig.agent(name).with("cluster", "etcd", [url]);
            ours.present(&mut agent);
            foreign.iter().for_each(|(key, file)| agent.set("cluster", key, theirs.0.join(file)));
            agent.started()
        };
        let sound = start("n1", &[]);
        until_equal(|| states(&sound), "n1:ready");
        start("n2", &[("ca_file", "ca.pem")]).await_problem("not signed by ca_file");
        start("n3", &[("cert_file", "cert.pem"), ("key_file", "key.pem")])
            .await_problem("trusts this node's cert_file");
        assert_eq!(states(&sound), "n1:ready");
        etcd.kill().and_then(|()| etcd.wait()).unwrap();
    });
}
