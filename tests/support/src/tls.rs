//! A certificate authority for one test, and an HTTPS proxy in front of any loopback server.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::Arc,
};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tempfile::TempDir;

use crate::{
    http::{ReceivedRequest, Server},
    process::output,
};

/// A new CA, and a certificate from it for 127.0.0.1. Generating them requires `openssl`.
pub struct Authority {
    folder: TempDir,
}

impl Authority {
    pub fn generate(name: &str) -> Self {
        let folder = TempDir::with_prefix("ca-").expect("a temporary folder");
        let certify = |options: &str| {
            let common = "req -x509 -config /dev/null -days 2 -nodes -newkey ec \
                          -pkeyopt ec_paramgen_curve:P-256";
            let arguments = common.split_whitespace().chain(options.split_whitespace());
            output(Command::new("openssl").args(arguments).current_dir(&folder));
        };
        certify(&format!(
            "-subj /CN={name} -addext basicConstraints=critical,CA:TRUE -keyout ca.key -out ca.pem"
        ));
        certify(
            "-subj /CN=server -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 \
             -addext extendedKeyUsage=serverAuth -keyout server.key -out server.pem",
        );
        Self { folder }
    }

    /// Returns the value of `SSL_CERT_FILE` that makes a client on Linux trust this CA.
    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// Starts an HTTPS server that forwards each request to `origin`, such as `http://127.0.0.1:8`.
    pub fn proxy(&self, origin: &str) -> Server {
        let file = |name| self.folder.path().join(name);
        let certificate = CertificateDer::from_pem_file(file("server.pem")).expect("a certificate");
        let key = PrivateKeyDer::from_pem_file(file("server.key")).expect("a key");
        #[allow(deprecated, reason = "the host uses ring too, and aws-lc takes minutes to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_no_client_auth().with_single_cert(vec![certificate], key)
            })
            .expect("the key fits the certificate");
        let address = origin.trim_start_matches("http://").to_owned();
        Server::listen(Some(Arc::new(config)), move |request| {
            forward(request, &address).unwrap_or_default()
        })
    }
}

fn forward(request: &ReceivedRequest, address: &str) -> io::Result<Vec<u8>> {
    let mut head = format!("{} {} HTTP/1.1\r\nconnection: close\r\n", request.method, request.path);
    for (name, value) in &request.headers {
        head += &format!("{name}: {value}\r\n");
    }
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(&[head.as_bytes(), b"\r\n", &request.body].concat())?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply)?;
    Ok(reply)
}
