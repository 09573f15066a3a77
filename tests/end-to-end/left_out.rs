//! Tests that keys and credentials stay out of a snapshot, and that a job which needed a file that
//! was left out gets a hint.

use std::fs;

use itertools::Itertools;
use schedhost_provision::builtin_credentials;
use schedhost_sandbox::{Cloud, builtin, builtin_names};
use schedhost_test_support::require;

use crate::world::{Running, World, assert_contains, require_ssh};

const API_KEY: &str = "5f1c09a7e3b24d68b0c7a91e4d3f2a6b";

/// A script that makes a key of each format in `secret`, and harmless lookalikes in `public`.
const MAKE_KEYS: &str = r#"set -e
mkdir secret public
cd secret
ssh-keygen -q -t ed25519 -N '' -f openssh
ssh-keygen -q -t rsa -b 2048 -m PEM -N 'a passphrase' -f encrypted-pkcs1
mv ./*.pub ../public
openssl genpkey -algorithm RSA -out pkcs8
openssl rsa -in pkcs8 -traditional -outform DER -out pkcs1-der
openssl pkcs8 -topk8 -in pkcs8 -nocrypt -outform DER -out pkcs8-der
openssl pkcs8 -topk8 -in pkcs8 -passout pass:word -outform DER -out encrypted-der
openssl ecparam -name prime256v1 -genkey -noout -outform DER -out sec1-der
openssl genpkey -algorithm ed25519 -out short-pem
openssl req -x509 -key pkcs8 -subj /CN=test -out ../public/certificate
openssl x509 -in ../public/certificate -outform DER -out ../public/certificate-der
openssl pkey -in pkcs8 -pubout -outform DER -out ../public/key-der
openssl pkcs12 -export -inkey pkcs8 -in ../public/certificate -passout pass:word -out pkcs12
sed 's/$/\r/' pkcs8 >crlf
sed 's|^|// |' pkcs8 >commented
sed "s/.*/b'&'/" pkcs8 >python-bytes
echo "{\"refresh_token\": \"1//$(openssl rand -hex 30)\", \"type\": \"authorized_user\"}" >gcloud
{ echo 'key: |'; sed 's/^/  /' pkcs8; } >yaml
printf '{"private_key": "%s"}' "$(sed 's/$/\\n/' pkcs8 | tr -d '\n')" >json
echo "client-key-data: $(base64 <pkcs8 | tr -d '\n')" >kubeconfig
echo "certificate-authority-data: $(base64 <../public/certificate | tr -d '\n')" >../public/kubeconfig
{ head -c 262100 /dev/zero; cat short-pem; head -c 300000 /dev/zero; } >in-a-large-file
printf 'PuTTY-User-Key-File-3: ssh-ed25519\nPrivate-Lines: 1\n%s\n' "$(openssl rand -base64 36)" >putty
echo "{\"kty\": \"OKP\", \"d\": \"$(openssl rand -hex 22)\"}" >jwk
printf '[Interface]\nPrivateKey = %s\n' "$(openssl rand -base64 32)" >wireguard
mkdir -m 700 "$HOME/.gnupg"
gpg --batch --passphrase '' --quick-generate-key test@example.org ed25519
gpg --export-secret-keys >openpgp
gpg --export-secret-keys --armor >openpgp-armoured
gpg --export >../public/openpgp
cp "$HOME"/.gnupg/private-keys-v1.d/*.key gpg-agent
gpgconf --kill all
printf 'if line == "-----BEGIN RSA PRIVATE KEY-----":\n    parse(line)\n' >../public/parser.py
printf -- '-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----\n' >../public/readme
echo 'VAST_API_KEY=put_your_own_key_here_before_you_run_it' >../public/env.example
"#;

/// Returns the files that a job finds, in order.
fn sent_files(world: &World) -> String {
    world.sh(&[], "find . -type f | cut -c3- | LC_ALL=C sort | xargs").exits(0).stdout
}

#[test]
fn private_keys_of_every_format_are_left_out_and_their_lookalikes_are_sent() {
    require!("private keys", "ssh-keygen", "openssl", "gpg");
    let world = World::new();
    Running::start(world.program("sh").args(["-c", MAKE_KEYS])).finish().exits(0);
    let names_in = |folder: &str| {
        let entries = fs::read_dir(world.project().join(folder)).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.map(|name| format!("{folder}/{name}")).sorted().collect_vec()
    };
    assert_eq!(sent_files(&world).trim(), names_in("public").join(" "));

    let plan = world.ok(&["run", "--dry-run", "--", "true"]);
    for name in names_in("secret") {
        assert_contains(&plan, &[&format!("{name} (built in: it holds a private key)")]);
    }
    world.sh(&[], "true").says(&["\"secret/crlf\" is left out", "`!secret/crlf`", "more files"]);
}

#[test]
fn a_machines_key_is_sent_only_if_the_ignore_file_names_it() {
    require_ssh!();
    let world = World::new();
    let server = world.server(&[]);
    world.write("keys/lab_key", &fs::read_to_string(server.key()).unwrap());
    let destination = server.destination_at(server.port());
    let known = server.known_hosts();
    world.configure(&format!(
        "[machines.lab]\nssh = {destination:?}\nkey = 'keys/lab_key'\nknown_hosts = {known:?}"
    ));
    let has_key = || world.sh(&[], "ls keys").exits(0).stdout == "lab_key\n";
    assert!(!has_key());
    for (line, is_sent) in [("!*", false), ("!keys/lab_key", true), ("!keys/", false)] {
        world.write(".schedhostignore", line);
        assert_eq!(has_key(), is_sent, "{line}");
    }
}

#[test]
fn a_file_with_a_cloud_credential_is_left_out_even_if_nothing_is_rented() {
    let world = World::new();
    world.write("notes.txt", &format!("the key is {API_KEY}"));
    world.write(".env", "export VAST_API_KEY='0a1b2c3d4e5f60718293a4b5c6d7e8f9'");
    let utf16 = format!("\u{feff}KEY={API_KEY}");
    let utf16 = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect_vec();
    fs::write(world.project().join("windows.env"), utf16).unwrap();
    world.write("token.py", "TOKEN = '1//a-refresh-token'");
    assert_eq!(sent_files(&world), "notes.txt token.py windows.env\n");

    // The capture cache trusts a file only once its time is a few seconds old.
    let written = fs::metadata(world.project().join("token.py")).unwrap().modified().unwrap();
    schedhost_test_support::wait::until("the files have settled", || {
        written.elapsed().unwrap().as_secs() >= 4
    });
    assert_eq!(sent_files(&world), "notes.txt token.py windows.env\n");
    world.write(world.home().join(".config/vastai/vast_api_key"), API_KEY);
    world.write(
        world.home().join(".config/gcloud/application_default_credentials.json"),
        r#"{"type": "authorized_user", "refresh_token": "1//a-refresh-token"}"#,
    );
    assert_eq!(sent_files(&world), "\n");
    world.sh(&[], "true").says(&["\"notes.txt\" is left out", "credential of cloud vast"]);

    world.write(".schedhostignore", "!notes.txt");
    assert_eq!(sent_files(&world), ".schedhostignore notes.txt\n");
    world.write(".schedhostignore", "");
    assert_eq!(sent_files(&world), ".schedhostignore\n");
}

#[test]
fn a_configured_clouds_own_credential_is_left_out_too() {
    let world = World::new().with_variable("LAB_TOKEN", "an-unusual-token");
    world.configure("[clouds.lab]\nplugin = 'vast'\ncredential = { env = 'LAB_TOKEN' }");
    world.write("settings.yaml", "token: an-unusual-token");
    let plan = world.ok(&["run", "--dry-run", "--", "true"]);
    assert_contains(&plan, &["settings.yaml (built in: it holds the credential of cloud lab)"]);
}

#[test]
fn a_data_set_with_a_credential_is_refused_until_the_ignore_file_names_it() {
    let world = World::new().with_variable("VAST_API_KEY", API_KEY);
    world.write(world.out("set/meta/login"), API_KEY);
    world.configure("[jobs.train]\ncommand = 'ls data/meta'\ndata.data = { path = '@OUT@/set' }");
    world.run(&["run"]).exits(2).says(&["credential of cloud vast", "`!data/meta/login`"]);
    world.write(".schedhostignore", "!data/meta/login");
    assert_eq!(world.ok(&["run"]), "login\n");
}

#[test]
fn the_list_of_built_in_credentials_agrees_with_the_adapters() {
    let sandbox = schedhost_runtime::sandbox().unwrap();
    let mut asked = Vec::new();
    for name in builtin_names().sorted() {
        let Some(bytes) = builtin(&format!("clouds/{name}")) else { continue };
        let plugin = sandbox.load(name, bytes).unwrap();
        let terms = Cloud::start(&plugin, &Default::default()).unwrap().terms().unwrap();
        asked.extend(terms.access.credential.map(|credential| (name, credential)));
    }
    assert_eq!(asked, builtin_credentials());
}

#[test]
fn a_job_that_fails_for_a_file_that_was_left_out_is_told_so() {
    let world = World::new();
    world.write(".gitignore", "data/\nlocal_*\n*.pt\n");
    world.write(".schedhostignore", "big.bin\n");
    for file in ["data/my set.csv", "pkg/local_settings.py", "sub/best.pt", "big.bin"] {
        world.write(file, "");
    }
    for (line, hint) in [
        (
            r#"python3 -c "open('data/my set.csv')""#,
            ["data/my set.csv, which", "(.gitignore:1: data/)", "`!data`"],
        ),
        (
            "python3 -c 'import pkg.local_settings'",
            ["pkg/local_settings.py, which", ".gitignore:2", "`!pkg/local_settings.py`"],
        ),
        ("cd sub; cat best.pt", ["sub/best.pt, which", ".gitignore:3", "`!sub/best.pt`"]),
        ("cat \"$PWD/big.bin\"", ["big.bin, which", ".schedhostignore:1", "remove that line"]),
    ] {
        world.sh(&[], line).exits(1).says(&hint);
        assert_contains(&world.ok(&["show"]), &hint);
    }
    for line in ["cat data/other.csv", "echo saving sub/best.pt; echo out of data; false"] {
        let stderr = world.sh(&[], line).exits(1).stderr;
        assert!(!stderr.contains("left out"), "{stderr}");
    }
    world.configure("[jobs.prepared]\ncommand = 'true'\nsetup = 'cat big.bin'");
    world.run(&["run"]).exits(1).says(&["big.bin, which", "left out"]);
}
