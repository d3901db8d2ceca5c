#!/bin/bash
# Starts a site. The first start enrols it, with the token that the hub has saved for it.
set -euo pipefail
token=$1 table=$2

# Enrolment writes site.toml last, and may be repeated if it was cut short.
if [[ ! -e site.toml ]]; then
    [[ -s $token ]] || echo "Waiting for the hub to write $token." >&2
    until [[ -s $token ]]; do sleep 1; done
    fedplat enrol "$(<"$token")" --data "clinics=$table" --columns age,pressure,smoker,outcome --auto-approve
fi
exec fedplat site site.toml
