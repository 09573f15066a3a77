import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from conftest import DAEMON, Fake, is_alive, until

NO_TMUX = "touch ~/.no_auto_tmux"


class Vast(Fake):
    def __init__(self, root):
        super().__init__("vast", root)

    def call(self, method, path, key=None, **options):
        headers = {"Authorization": f"Bearer {key or self.facts['key']}"}
        return self.http.request(method, f"{self.endpoint}/api/{path}", headers=headers, **options)

    def create(self, offer=101, **fields):
        body = {"image": "ubuntu", "runtype": "ssh_direc ssh_proxy", "onstart": NO_TMUX} | fields
        return self.call("PUT", f"v0/asks/{offer}/", json=body)

    def rent(self, **fields):
        id = self.create(**fields).json()["new_contract"]
        self.call("POST", f"v0/instances/{id}/ssh/", json={"ssh_key": self.public_key})
        return id

    def show(self, id):
        return self.call("GET", f"v0/instances/{id}/").json()["instances"]

    def direct(self, id):
        row = until(lambda: (row := self.show(id)).get("ports") and row)
        return row["public_ipaddr"].strip(), row["ports"]["22/tcp"][0]["HostPort"]

    def cli(self, *arguments, key=None):
        # Without all of these, the CLI would contact the real service or read real keys.
        env = {
            "HOME": str(self.root / "cli"),
            "VAST_URL": self.endpoint,
            "VAST_API_KEY": key or self.facts["key"],
            "VASTAI_NO_UPDATE_CHECK": "1",
        }
        argv = [Path(sys.executable).with_name("vastai"), *map(str, arguments), "--raw"]
        return subprocess.run(argv, env=env, capture_output=True, text=True, check=True)


@pytest.fixture
def vast(start):
    return start(Vast)


def test_the_official_cli_rents_and_returns_a_machine(vast):
    query = "gpu_name=RTX_3090 num_gpus=1 gpu_ram>=24 dph<0.5 reliability>0.9"
    offers = json.loads(vast.cli("search", "offers", query, "-o", "dph").stdout)
    assert [offer["id"] for offer in offers] == [104, 101]

    options = ["--image", "ubuntu", "--disk", 40, "--ssh", "--direct", "--bid_price", 0.15]
    options += ["--label", "mine", "--env", "-e A=b -p 80:80", "--onstart-cmd", NO_TMUX]
    id = json.loads(vast.cli("create", "instance", 101, *options).stdout)["new_contract"]
    vast.cli("attach", "ssh", id, vast.public_key)
    vast.login(*vast.direct(id), "true")
    row = json.loads(vast.cli("show", "instance", id).stdout)
    assert (row["actual_status"], row["is_bid"], row["label"]) == ("running", True, "mine")

    vast.set(page_size=2)
    for _ in range(4):
        vast.post("plant", label="theirs")
    assert len(json.loads(vast.cli("show", "instances").stdout)) == 5
    assert len(json.loads(vast.cli("show", "instances", "--label", "mine").stdout)) == 1

    vast.cli("change", "bid", id, "--price", 0.3)
    assert vast.instance()["price"] == 0.3
    vast.cli("stop", "instance", id)
    assert vast.instance()["state"] == "stopped"
    vast.cli("start", "instance", id)
    assert vast.reaches("running")["boots"] == 2
    vast.cli("destroy", "instance", id, "-y")
    assert vast.instance()["state"] == "gone"


def test_the_official_cli_understands_errors(vast):
    assert "Invalid user key" in vast.cli("show", "instances", key="wrong").stderr
    assert "no_such_ask" in vast.cli("create", "instance", 999, "--image", "ubuntu").stderr
    vast.set(credit=0)
    assert "lacks credit" in vast.cli("create", "instance", 101, "--image", "ubuntu").stderr


def test_logins_need_an_attached_key_and_no_tmux(vast):
    vast.set(env={"EXTRA": "a 'b'"}, login_delay=0)
    id = vast.create(onstart="echo $A >seen", env={"A": "b"}).json()["new_contract"]
    direct = vast.direct(id)
    assert "Permission denied" in vast.ssh(*direct, "true").stderr
    vast.call("POST", f"v0/instances/{id}/ssh/", json={"ssh_key": vast.public_key})
    assert "not a terminal" in vast.ssh(*direct, "true").stderr

    home = vast.instance()["home"]
    Path(home, ".no_auto_tmux").touch()
    row = vast.show(id)
    result = vast.ssh(row["ssh_host"].strip(), row["ssh_port"], 'echo "$PWD,$A,$EXTRA"')
    assert result.stdout == f"{home},,a 'b'\n"
    assert result.stderr.endswith("Have fun!\n")
    assert vast.read("seen") == "b"
    assert "refused" in vast.ssh(direct[0], row["ssh_port"], "true").stderr


def test_an_outbid_kills_daemons_and_keeps_the_disk_and_host_key(vast):
    id = vast.rent(price=0.15)
    vast.rent(onstart=DAEMON)
    before = vast.direct(id)
    vast.login(*before, DAEMON)
    daemon, neighbour = vast.read("pid"), vast.read("pid", 1)
    host_key = vast.instance()["host_key"]

    vast.post("revoke", id=id)
    assert not is_alive(daemon)
    assert is_alive(neighbour)
    assert (vast.show(id)["actual_status"], vast.show(id)["cur_state"]) == ("exited", "stopped")

    vast.post("resume", id=id)
    assert vast.direct(id) != before
    assert vast.login(*vast.direct(id), "cat pid", host_key).stdout.strip() == daemon
    vast.call("DELETE", f"v0/instances/{id}/")
    assert not Path(vast.instance()["home"]).exists()
    assert vast.show(id) is None
    assert vast.call("DELETE", f"v0/instances/{id}/").json()["error"] == "no_such_instance"


@pytest.mark.parametrize("end", ["communicate", "terminate", "kill"])
def test_nothing_outlives_the_fake(vast, end):
    vast.rent(onstart=DAEMON)
    daemon = vast.read("pid")
    sshd = vast.read("../sshd.pid")
    getattr(vast.process, end)()
    vast.process.wait()
    until(lambda: not is_alive(daemon) and not is_alive(sshd))


def test_an_offline_machine_works_on_unseen(vast):
    id = vast.rent(onstart=f"{NO_TMUX}; {DAEMON}")
    address = vast.direct(id)
    daemon = vast.read("pid")
    vast.post("offline", id=id)
    assert vast.show(id)["actual_status"] == "offline"
    assert vast.ssh(*address, "true").returncode == 255
    assert vast.ledger()["bill"] == vast.ledger()["bill"]
    vast.post("resume", id=id)
    vast.login(*address, f"kill -0 {daemon}")


def test_an_instance_key_reaches_only_its_instance(vast):
    stop = (
        'curl -sX PUT -H "Authorization: Bearer $CONTAINER_API_KEY" -d \'{"state":"stopped"}\' '
        f"{vast.endpoint}/api/v0/instances/$CONTAINER_ID/"
    )
    id, other = vast.rent(onstart=f"echo $CONTAINER_API_KEY >key; {stop}"), vast.rent()
    vast.reaches("stopped")
    key = vast.read("key")
    assert vast.call("DELETE", f"v0/instances/{other}/", key).status_code == 401
    assert vast.call("GET", "v1/instances/", key).status_code == 401
    assert (
        vast.call("PUT", f"v0/instances/{id}/", key, json={"state": "running"}).status_code == 401
    )
    assert vast.call("DELETE", f"v0/instances/{id}/", key).json()["success"]


def test_the_bill_counts_the_gpu_while_running_and_the_disk_throughout(vast):
    vast.set(offers=[{"id": 1, "dph_base": 36, "storage_cost": 72}], download_gb=10)
    id = vast.rent(offer=1, disk=20)
    until(lambda: vast.instance()["running_seconds"] > 0.1)
    vast.call("PUT", f"v0/instances/{id}/", json={"state": "stopped"})
    stopped = vast.instance()
    until(lambda: vast.instance()["cost"] > stopped["cost"])
    vast.call("DELETE", f"v0/instances/{id}/")
    gone = vast.instance()
    assert gone["running_seconds"] == stopped["running_seconds"]
    expected = (36 * gone["running_seconds"] + 2 * (gone["ended"] - gone["created"])) / 3600
    assert vast.ledger()["bill"] == pytest.approx(expected + 10 * 0.004)


def test_traffic_is_billed_in_both_directions(vast):
    vast.set(offers=[{"id": 1, "inet_down_cost": 3, "inet_up_cost": 100}], download_gb=2)
    vast.login(*vast.direct(vast.rent(offer=1)), "head -c 5000000 /dev/zero")
    instance = vast.instance()
    assert 2 < instance["inbound_gb"] < 2.001
    assert instance["outbound_gb"] == pytest.approx(0.005, rel=0.05)
    assert vast.ledger()["bill"] == pytest.approx(6.5, rel=0.01)


def test_a_failing_pull_is_billed_and_never_ends(vast):
    vast.set(download_gb=10)
    id = vast.rent(offer=119)
    until(lambda: "unexpected EOF" in (vast.show(id)["status_msg"] or ""))
    assert vast.show(id)["actual_status"] == "loading"
    assert vast.ledger()["bill"] >= 10 * 0.004


def test_only_onstart_sees_the_python_and_the_variables_of_the_image(vast):
    vast.set(image_env={"FROM_IMAGE": "yes"})
    look = 'echo "[$(python -c "print(1)" 2>/dev/null),$FROM_IMAGE]"'
    id = vast.rent(onstart=f"{NO_TMUX}; {look} >seen")
    assert vast.read("seen") == "[1,yes]"
    assert vast.login(*vast.direct(id), f"python3 -V >&2 && {look}").stdout == "[,]\n"


def test_searches_are_counted_in_rows_and_sort_only_a_sample(vast):
    def search():
        return vast.call("POST", "v0/bundles/", json={"order": [["id", "asc"]], "limit": 16})

    vast.set(offers=[{"id": id} for id in range(2000)], search_quota=20)
    found = [offer["id"] for offer in search().json()["offers"]]
    assert found == sorted(found) != list(range(16))
    assert search().ok
    assert search().json()["error"] == "search_quota_exceeded"
    assert vast.ledger()["search_rows"] == 32


def test_spent_credit_stops_everything(vast):
    vast.rent()
    vast.set(credit=1e-6)
    vast.reaches("stopped")
    assert vast.create().json()["error"] == "insufficient_credit"


@pytest.mark.parametrize(
    ("fault", "status", "made"),
    [
        ({"kind": "error", "error": "offer_gone"}, 404, 0),
        ({"kind": "error_after", "error": {"status": 504, "body": "timeout"}}, 504, 1),
        ({"kind": "drop_before"}, None, 0),
        ({"kind": "drop"}, None, 1),
        ({"kind": "twice", "delay": 0.1}, 200, 2),
        ({"kind": "late", "delay": 0.1}, None, 1),
        ({"kind": "failed_yet_created", "status": 400}, 400, 1),
    ],
)
def test_faults_of_create(vast, fault, status, made):
    vast.set(boot_delay=600)
    vast.fault("create", skip=1, **fault)
    assert vast.create().ok
    if status:
        assert vast.create().status_code == status
    else:
        with pytest.raises(requests.ConnectionError):
            vast.create()
    until(lambda: not vast.ledger()["late"])
    assert vast.create().ok
    assert vast.ledger()["live"] == 2 + made


@pytest.mark.parametrize(("kind", "made"), [("hold_before", 0), ("hold_after", 1)])
def test_a_held_request_waits_for_its_release(vast, kind, made):
    vast.fault("create", kind)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(vast.create)
        assert until(lambda: vast.ledger()["held"]) == [{"call": "create", "kind": kind}]
        live, was_done = vast.ledger()["live"], reply.done()
        vast.post("release")
    assert (live, was_done) == (made, False)
    assert reply.result().json()["success"]


def test_flawed_machines(vast):
    vast.set(login_delay=0)
    vast.fault("create", "never_boots", status="created")
    vast.fault("create", "never_admits")
    vast.fault("create", "host_key_changes")
    stuck, closed, changing = vast.rent(), vast.rent(), vast.rent()
    assert "Permission denied" in vast.ssh(*vast.direct(closed), "true").stderr
    assert "OCI runtime create failed" in vast.show(stuck)["status_msg"]
    first = vast.instance(2)["host_key"]
    vast.ssh(*vast.direct(changing), "true", first)
    until(lambda: vast.instance(2)["host_key"] != first)
    assert "verification failed" in vast.ssh(*vast.direct(changing), "true", first).stderr


def test_bids(vast):
    search = {"type": "bid", "id": {"eq": 101}, "allocated_storage": 48}
    [offer] = vast.call("POST", "v0/bundles/", json=search).json()["offers"]
    assert offer["dph_total"] == pytest.approx(offer["min_bid"] + 0.15 * 48 / 720)
    vast.create()
    assert (vast.instance()["spot"], vast.instance()["price"]) == (False, 0.2)
    low = vast.create(price=0.01).json()
    assert not low["success"]
    assert vast.show(low["new_contract"])["cur_state"] == "stopped"


def test_limits(vast):
    vast.set(search_quota=0, rate_scale=600, rate_body="text", retry_after=True)
    assert "X-RateLimit-Reset" in vast.call("POST", "v0/bundles/", json={}).headers
    assert vast.call("GET", "v1/instances/").ok
    early = vast.call("GET", "v1/instances/")
    assert (early.status_code, early.text) == (429, "API requests too frequent")
    assert int(early.headers["Retry-After"]) > 0


@pytest.mark.parametrize(
    "fields",
    [{"disk": 7}, {"price": 129}, {"env": "A=b"}, {"onstart": "#" * 4097}, {"label": "x" * 257}],
)
def test_bad_creates_are_refused(vast, fields):
    assert vast.create(**fields).status_code == 400


def test_carelessness_is_recorded(vast):
    assert vast.call("GET", "v0/instances/").status_code == 410
    vast.call("GET", "v1/instances/", params={"api_key": vast.facts["key"]})
    vast.call("DELETE", f"v0/instances/{vast.post('plant', label='theirs')['id']}/")
    vast.create(onstart="PATH=/usr/bin; : >ran")
    home = vast.reaches("running", 1)["home"]
    assert not Path(home, "../boot.sh").exists()
    words = ["deprecated", "key in the URL", "somebody else's", "not run"]
    assert [word in text for word, text in zip(words, vast.violations())] == [True] * 4


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("set", {"boot_dealy": 1}),
        ("set", {"banner": "loud"}),
        ("faults", {"call": "insert", "kind": "drop"}),
        ("faults", {"call": "create", "kind": "error"}),
    ],
)
def test_misspelt_controls_are_refused(vast, name, body):
    assert vast.http.post(f"{vast.endpoint}/_fake/{name}", json=body).status_code == 400


def test_the_other_readings_of_offers_and_rows(vast):
    def search(**query):
        return vast.call("POST", "v0/bundles/", json=query).json()["offers"]

    assert search(id={"eq": 115})
    vast.set(search="cautious", cpu_ram="machine", inet_unit="megabyte")
    assert not search(id={"eq": 115})
    assert [(o["cpu_ram"], o["inet_up"]) for o in search(id={"eq": 101})] == [(256000, 100)]
    vast.set(search="sloppy", search_cap=3, exclusive_offers=True, show_ports="array")
    id = vast.rent()
    assert [offer["id"] for offer in search(id={"eq": 115})] == [102, 103, 104]
    assert vast.create().status_code == 404
    assert isinstance(until(lambda: vast.show(id)["ports"])[0], int)


def test_listings_may_lag_behind_creates_and_destroys(vast):
    def listed():
        return [row["id"] for row in vast.call("GET", "v1/instances/").json()["instances"]]

    vast.set(listing_lag=600, destroy_lag=600, destroy_offline="deferred")
    id = vast.rent()
    assert listed() == []
    vast.post("offline", id=id)
    assert vast.call("DELETE", f"v0/instances/{id}/").json()["success"]
    assert vast.ledger()["live"] == 1
    vast.post("resume", id=id)
    vast.reaches("gone")
    vast.set(listing_lag=0)
    assert listed() == [id]


def test_a_busy_offer_fails_or_leaves_a_stopped_instance(vast):
    vast.set(busy_offers=[101])
    assert vast.create().status_code == 410
    id = vast.rent(price=0.15)
    start = vast.call("PUT", f"v0/instances/{id}/", json={"state": "running"})
    assert (start.json()["success"], vast.instance()["state"]) == (False, "stopped")


@pytest.mark.parametrize(
    ("flaw", "shown"),
    [
        (None, "NVIDIA GeForce RTX 4080 SUPER, 580.95.05, 8.9\n" * 2),
        (None, "CUDA Version: 13.0"),
        (None, f" {40 << 20} "),
        ("broken_driver", "couldn't communicate"),
        ("old_driver", "CUDA Version: 11.4"),
        ("missing_gpu", "count 1\n"),
        ("wrong_gpu", "GTX 1060"),
        ("small_disk", f" {10 << 20} "),
    ],
)
def test_an_instance_shows_the_hardware_of_its_offer_unless_that_is_flawed(vast, flaw, shown):
    vast.set(offers=[{"id": 1, "gpu_name": "RTX 4080S", "num_gpus": 2, "flaw": flaw}])
    assert "flaw" not in vast.call("POST", "v0/bundles/", json={}).text
    query = "nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader"
    command = f"{query}; nvidia-smi; echo count $(nvidia-smi -L | wc -l); df -Pk ."
    assert shown in vast.login(*vast.direct(vast.rent(offer=1, disk=40)), command).stdout
