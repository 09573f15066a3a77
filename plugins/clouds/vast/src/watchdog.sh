# shellcheck shell=sh disable=SC2154
# What the watchdog needs on vast.ai, given $vast_api. Comments and indentation are not sent.

# Calls the API about this instance, with the key that works for this instance alone.
vast_call() {
    set -- "$1" "$2" "$vast_api/api/v0/instances/$CONTAINER_ID/" "Bearer $CONTAINER_API_KEY"
    if command -v curl >/dev/null; then
        curl -fsS -m 60 -X "$1" -d "$2" -H "Authorization: $4" \
            -H 'Content-Type: application/json' "$3"
    elif command -v python3 >/dev/null; then
        python3 -c 'import sys, urllib.request as http
_, method, body, url, key = sys.argv
headers = {"Authorization": key, "Content-Type": "application/json"}
request = http.Request(url, body.encode(), headers, method=method)
print(http.urlopen(request, timeout=60).read().decode())' "$@"
    else
        wget -qO- -T 60 -t 1 --method="$1" --body-data="$2" --header="Authorization: $4" \
            --header='Content-Type: application/json' "$3"
    # A refusal may come with the status 200.
    fi | grep -q '"success": *true'
}
stop_machine() { vast_call PUT '{"state":"stopped"}'; }
destroy_machine() { vast_call DELETE '{}'; }
login_home() { echo ~; }
