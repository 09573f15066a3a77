import json
import sys
import time
import uuid
from datetime import datetime, timezone
from functools import reduce
from operator import getitem
from pathlib import Path

import httplib2
import pytest
from google.auth import impersonated_credentials
from google.auth.exceptions import RefreshError
from google.oauth2 import credentials, service_account
from google_auth_httplib2 import AuthorizedHttp, Request
from googleapiclient.discovery import build_from_document
from googleapiclient.errors import HttpError

from conftest import DAEMON, FOLDER, Fake, is_alive, until

sys.path.insert(0, str(FOLDER))
from fake_clouds.gce import discovery

ZONE = "us-central1-a"
SCOPES = ["https://www.googleapis.com/auth/compute"]
IMAGE = "projects/debian-cloud/global/images/family/debian-12"


def http():
    return httplib2.Http(proxy_info=None)


class Gce(Fake):
    """Driven by Google's client, which is always handed its credentials and never seeks any."""

    def __init__(self, root):
        super().__init__("gce", root)
        self.project = self.facts["project"]
        self.at = {"project": self.project, "zone": ZONE}
        self.account = json.loads(Path(self.facts["service_account_file"]).read_text())
        self.use(self.credentials())

    def credentials(self, scopes=SCOPES, **changes):
        make = service_account.Credentials.from_service_account_info
        return make(self.account | changes, scopes=scopes)

    def use(self, credentials):
        self.api = build_from_document(
            discovery.document(),
            http=AuthorizedHttp(credentials, http()),
            client_options={"api_endpoint": f"{self.endpoint}/compute/v1/"},
        )
        self.vms = self.api.instances()

    def body(self, name="vm", script="", **scheduling):
        card = f"projects/{self.project}/zones/{ZONE}/acceleratorTypes/nvidia-tesla-t4"
        disk = {"diskSizeGb": "73", "sourceImage": IMAGE}
        metadata = {
            "ssh-keys": f"{self.facts['user']}:{self.public_key}",
            "enable-guest-attributes": "TRUE",
            "startup-script": script,
        }
        return {
            "name": name,
            "machineType": f"zones/{ZONE}/machineTypes/n1-standard-4",
            "guestAccelerators": [{"acceleratorType": card, "acceleratorCount": 1}],
            "scheduling": {"provisioningModel": "SPOT", "automaticRestart": False} | scheduling,
            "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
            "networkInterfaces": [{"accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}],
            "metadata": {"items": [{"key": k, "value": v} for k, v in metadata.items()]},
            "labels": {"owner": "me"},
        }

    def finish(self, request):
        """Waits for the request's operation, and gives its error code if it has one."""
        name = checked(request, "Operation")["name"]
        wait = self.api.zoneOperations().wait(operation=name, **self.at)
        done = until(lambda: (now := checked(wait, "Operation"))["status"] == "DONE" and now)
        return done.get("error", {"errors": [{}]})["errors"][0].get("code")

    def insert(self, *arguments, **scheduling):
        return self.finish(self.vms.insert(body=self.body(*arguments, **scheduling), **self.at))

    def do(self, method, **arguments):
        return self.finish(getattr(self.vms, method)(instance="vm", **arguments, **self.at))

    def get(self):
        return checked(self.vms.get(instance="vm", **self.at), "Instance")

    def address(self):
        return self.get()["networkInterfaces"][0]["accessConfigs"][0]["natIP"], self.facts[
            "ssh_port"
        ]


def checked(request, schema):
    """The reply, which must keep to the discovery document too."""
    reply = request.execute()
    discovery.check_value(reply, {"$ref": schema}, "reply", None)
    return reply


def refusal(action):
    with pytest.raises(HttpError) as caught:
        action()
    return caught.value


@pytest.fixture
def gce(start):
    return start(Gce)


def test_googles_client_rents_and_returns_a_machine(gce):
    gce.set(host_key_delay=600)
    assert gce.insert("vm", f"echo boot >>boots; {DAEMON}") is None
    keys = gce.vms.getGuestAttributes(instance="vm", queryPath="hostkeys/", **gce.at)
    assert "Guest Attribute" in refusal(keys.execute).reason
    gce.set(host_key_delay=0)
    [key] = checked(keys, "GuestAttributes")["queryValue"]["items"]
    host_key, before = f"{key['key']} {key['value']}", gce.address()
    gce.login(*before, "true", host_key)
    gce.login(gce.get()["networkInterfaces"][0]["networkIP"], before[1], "true", host_key)
    daemon = gce.read("pid")

    on_demand = {"provisioningModel": "STANDARD", "onHostMaintenance": "TERMINATE"}
    assert refusal(lambda: gce.do("setScheduling", body=on_demand)).status_code == 400
    assert gce.do("stop") is None
    assert not is_alive(daemon)
    assert gce.do("setScheduling", body=on_demand) is None
    assert gce.do("start") is None
    assert not gce.instance()["spot"]
    assert gce.address() != before
    gce.login(*gce.address(), "test $(wc -l <boots) = 2", host_key)

    assert gce.do("delete") is None
    assert refusal(gce.get).status_code == 404
    assert not Path(gce.instance()["home"]).exists()


def test_listing(gce):
    for number, zone in enumerate([ZONE, ZONE, ZONE, "us-east1-c", "us-west1-b"]):
        gce.post("plant", label=f"vm{number}", zone=zone, labels={"owner": "ab"[number == 1]})
    gce.set(page_size=2, empty_first_page=True, unreachable=["us-west1-b"])
    request = gce.vms.aggregatedList(project=gce.project, filter='labels.owner = "a"')
    pages = []
    while request:
        reply = checked(request, "InstanceAggregatedList")
        pages.append([vm["name"] for z in reply["items"].values() for vm in z.get("instances", [])])
        request = gce.vms.aggregatedList_next(request, reply)
    assert pages == [[], ["vm0", "vm2"], ["vm3"]]
    assert reply["unreachables"] == ["zones/us-west1-b"]

    gce.set(empty_first_page=False)
    for expression, names in {
        '(labels.owner:*) (name != "vm0")': ["vm1", "vm2"],
        "(name = vm0) OR (name = vm1) AND labels.owner = b": ["vm1"],
        "name eq .*2": ["vm2"],
        "labels.other:*": [],
    }.items():
        reply = checked(gce.vms.list(filter=expression, **gce.at), "InstanceList")
        assert [vm["name"] for vm in reply.get("items", [])] == names


def test_the_catalog(gce):
    gce.set(missing={ZONE: ["n1-standard-4"]}, prices={"g2-standard-4": 1.25})
    assert "does not exist in zone" in refusal(gce.insert).reason
    types = gce.api.machineTypes().aggregatedList(project=gce.project, filter="name=g2-standard-24")
    [found] = checked(types, "MachineTypeAggregatedList")["items"][f"zones/{ZONE}"]["machineTypes"]
    assert found["accelerators"][0]["guestAcceleratorCount"] == 2
    cards = gce.api.acceleratorTypes().aggregatedList(project=gce.project)
    checked(cards, "AcceleratorTypeAggregatedList")
    checked(gce.api.images().getFromFamily(project="debian-cloud", family="debian-12"), "Image")
    wanted = {"machineType": "g2-standard-4", "scheduling": {"provisioningModel": "SPOT"}}
    body = {"types": ["PRICE"], "instanceProperties": wanted}
    history = gce.api.advice().capacityHistory(project=gce.project, region="us-east1", body=body)
    price = checked(history, "CapacityHistoryResponse")["priceHistory"][-1]["listPrice"]
    assert (price["units"], price["nanos"]) == ("1", 250_000_000)


def test_tokens(gce, start):
    user = json.loads(Path(gce.facts["authorized_user_file"]).read_text())
    del user["type"]  # Google's own loader would ignore the file's token_uri.
    gce.use(credentials.Credentials(None, **user))
    gce.vms.list(**gce.at).execute()
    [token] = gce.ledger()["tokens"]
    url = f"{gce.endpoint}/compute/v1/projects/{gce.project}/aggregated/instances"
    assert gce.http.get(url).status_code == 401
    gce.set(token_lifetime=0)
    assert gce.http.get(url, headers={"Authorization": f"Bearer {token}"}).status_code == 401

    (gce.root / "other").mkdir()
    stranger = start(lambda root: Gce(root / "other")).account["private_key"]
    gce.set(clock_skew=7200)
    for bad, complaint in [
        (credentials.Credentials(None, **user | {"refresh_token": "old"}), "expired or revoked"),
        (gce.credentials(private_key=stranger), "Signature"),
        (gce.credentials(), "short-lived"),
    ]:
        with pytest.raises(RefreshError, match=complaint):
            bad.refresh(Request(http()))


def test_impersonation(gce):
    file = json.loads(Path(gce.facts["impersonated_service_account_file"]).read_text())

    def impersonated(scopes):
        url = file["service_account_impersonation_url"].replace("http:", "https:")
        return impersonated_credentials.Credentials(
            gce.credentials(), "runner", scopes, file["delegates"], iam_endpoint_override=url
        )

    def without_tls(url, **request):
        """Google's client insists on an https URL."""
        url = url.replace("https:", "http:")
        assert url.startswith(gce.endpoint)
        return Request(http())(url, **request)

    def token(credentials):
        credentials.refresh(without_tls)
        return {"Authorization": f"Bearer {credentials.token}"}

    url = f"{gce.endpoint}/compute/v1/projects/{gce.project}/aggregated/instances"
    assert gce.http.get(url, headers=token(impersonated(SCOPES))).status_code == 200
    assert gce.http.get(url, headers=token(impersonated(["openid"]))).status_code == 403
    gce.set(may_impersonate=False)
    with pytest.raises(RefreshError, match="getAccessToken"):
        token(impersonated(SCOPES))


def test_stock_and_quota_fail_in_the_operation(gce):
    gce.set(stock={ZONE: 1})
    assert gce.insert("first") is None
    assert gce.insert() == "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"
    gce.set(stock={}, quota={"us-central1": 1}, failed_insert="hidden")
    assert gce.insert() == "QUOTA_EXCEEDED"
    gce.set(quota={})
    gce.fault("insert", "operation_error", error="vanished")
    assert gce.insert() == "RESOURCE_NOT_FOUND"
    assert [vm["state"] for vm in gce.ledger()["instances"]] == ["running", "gone"]


def test_repeated_and_aborted_inserts(gce):
    gce.fault("insert", "never_boots")
    insert = gce.vms.insert(body=gce.body(), requestId=str(uuid.uuid4()), **gce.at)
    assert insert.execute()["name"] == insert.execute()["name"]
    gce.set(request_ids="forgotten", early_delete="not_ready")
    assert refusal(insert.execute).status_code == 409
    assert "is not ready" in refusal(lambda: gce.do("delete")).reason
    gce.set(request_ids="zone", early_delete="aborts")
    assert gce.do("delete") is None
    assert insert.execute()["httpErrorStatusCode"] == 409


def test_preemption_warns_signals_and_kills(gce):
    flag = "http://$GCE_METADATA_HOST/computeMetadata/v1/instance/preempted"
    script = f"""trap 'curl -sH Metadata-Flavor:Google {flag} >told' TERM
                 echo $$ >pid; while :; do sleep 1; done"""
    gce.set(notice=2)
    gce.insert("vm", script)
    pid = gce.read("pid")
    gce.post("revoke", id="vm")
    assert gce.read("told") == "TRUE"
    gce.reaches("stopped")
    assert not is_alive(pid)
    query = 'operationType = "compute.instances.preempted"'
    records = checked(gce.api.zoneOperations().list(filter=query, **gce.at), "OperationList")
    assert [record["targetId"] for record in records["items"]] == [gce.get()["id"]]


def test_a_guest_switches_off_only_itself(gce):
    names = ["poweroff", "shutdown", "halt", "reboot", "systemctl", "sudo"]
    script = f"""cd "$(getent passwd {gce.facts["user"]} | cut -d: -f6)"
                 command -v {" ".join(names)} >found
                 until [ -e go ]; do sleep 0.05; done; sudo -n poweroff"""
    gce.insert("vm", script, instanceTerminationAction="DELETE")
    home = Path(gce.instance()["home"])
    until(lambda: gce.read("found").split() == [str(home.parent / "bin" / name) for name in names])
    (home / "go").touch()  # Only now that the stand-ins are known to come first.
    gce.reaches("stopped")
    assert gce.get()["status"] == "TERMINATED"
    assert "lastStopTimestamp" in gce.get()


def test_run_limits(gce):
    gce.set(shortest_run=0)
    gce.insert("vm", maxRunDuration={"seconds": "1"}, instanceTerminationAction="DELETE")
    assert gce.reaches("gone")["running_seconds"] >= 1 + 1.5
    soon = datetime.fromtimestamp(time.time() + 3, timezone.utc).isoformat()
    gce.insert("vm", terminationTime=soon, instanceTerminationAction="STOP")
    gce.reaches("stopped", 1)
    assert "in the past" in refusal(lambda: gce.do("start")).reason


def test_only_a_vm_that_has_halted_escapes_its_run_limit(gce):
    gce.set(shortest_run=0, termination_delay=0, notice=0)
    script = """grep -q 'reaches the fake' "$(command -v poweroff)" && poweroff"""
    limit = {"maxRunDuration": {"seconds": "3"}, "instanceTerminationAction": "DELETE"}
    gce.insert("vm", script, **limit)
    gce.reaches("stopped")
    gce.set(notice=4)
    gce.insert("slow", script, **limit)
    gce.reaches("gone", 1)
    assert gce.get()["status"] == "TERMINATED"
    assert "resourceStatus" not in gce.get()


def test_the_bill_has_a_minimum_of_a_minute(gce):
    gce.set(prices={"n1-standard-4": 6}, minute_minimum=True)
    gce.insert()
    gce.do("delete")
    vm = gce.instance()
    disk = 0.01 * (vm["ended"] - vm["created"]) / 3600
    assert gce.ledger()["bill"] == pytest.approx(0.1 + disk, abs=1e-4)


def test_os_login_ignores_keys(gce):
    gce.set(os_login="project", login_delay=0)
    gce.insert()
    assert "Permission denied" in gce.ssh(*gce.address(), "true").stderr


def test_rate_limits_are_403(gce):
    gce.set(rate_limit=1, rate_scale=10)
    gce.vms.list(**gce.at).execute()
    error = refusal(gce.vms.list(**gce.at).execute)
    assert (error.status_code, error.error_details[0]["reason"]) == (403, "rateLimitExceeded")


BAD_BODIES = [
    ("name", "My_VM", "must match"),
    ("name", None, "required"),
    ("status", "RUNNING", "output only"),
    ("spot", True, "no field"),
    ("machineType", "n1-standard-4", "not a URL"),
    ("machineType", f"zones/{ZONE}/machineTypes/g2-standard-4", "no guestAccelerators"),
    ("machineType", f"zones/{ZONE}/machineTypes/n1-standard-64", "cannot have 1"),
    ("labels.owner", "a.b", "label value"),
    ("metadata.items", {"a": "b"}, "type array"),
    ("guestAccelerators.0.acceleratorCount", "1", "type integer"),
    ("disks.0.autoDelete", None, "autoDelete"),
    ("disks.0.initializeParams.diskSizeGb", 100, "type string"),
    ("disks.0.initializeParams.diskSizeGb", "9", "10 GB"),
    ("scheduling.provisioningModel", "spot", "one of"),
    ("scheduling.provisioningModel", "STANDARD", "MIGRATE"),
    ("scheduling.automaticRestart", True, "auto-restart"),
    ("scheduling.maxRunDuration", "60s", "type object"),
    ("scheduling.maxRunDuration", {"seconds": "60"}, "instanceTerminationAction"),
    ("scheduling.preemptionNoticeDuration", {"seconds": "60"}, "0 or 120"),
]


def test_bad_requests_are_refused_and_recorded(gce):
    for path, value, complaint in BAD_BODIES:
        body = gce.body()
        *parents, name = (int(step) if step.isdigit() else step for step in path.split("."))
        inner = reduce(getitem, parents, body)
        inner[name] = value
        if value is None:
            del inner[name]
        assert complaint in refusal(gce.vms.insert(body=body, **gce.at).execute).reason
    zero = gce.vms.insert(body=gce.body(), requestId=str(uuid.UUID(int=0)), **gce.at)
    assert "UUID" in refusal(zero.execute).reason
    undeclared = gce.vms.aggregatedList(project=gce.project)
    undeclared.uri += "&returnPartialSuccess=true"
    assert "returnPartialSuccess" in refusal(undeclared.execute).reason
    assert len(gce.violations()) == len(BAD_BODIES) + 2
    assert gce.ledger()["instances"] == []


def test_a_guest_reboots_and_a_preemption_may_delete(gce):
    script = """echo boot >>boots
                grep -q 'reaches the fake' "$(command -v reboot)" && mkdir once && reboot"""
    gce.insert("vm", script, instanceTerminationAction="DELETE")
    until(lambda: gce.read("boots").split() == ["boot", "boot"])
    gce.post("revoke", id=gce.get()["id"])
    gce.reaches("gone")


def test_a_run_limit_may_go_on_through_a_stop(gce):
    gce.insert("vm", maxRunDuration={"seconds": "600"}, instanceTerminationAction="STOP")
    deadlines = [gce.instance()["expires"]]
    for clock in ("continues", "resets"):
        gce.set(run_clock=clock)
        gce.do("stop")
        gce.do("start")
        deadlines.append(gce.instance()["expires"])
    assert deadlines[0] == deadlines[1] < deadlines[2]


def test_a_vm_shows_its_gpu_and_disk(gce):
    gce.insert()
    command = "nvidia-smi --query-gpu=name,memory.total --format=csv,noheader; df -Pk ."
    gpu, _, disk = gce.login(*gce.address(), command).stdout.splitlines()
    assert gpu == "Tesla T4, 15360 MiB"
    assert 69 << 20 < int(disk.split()[1]) < 73 << 20
