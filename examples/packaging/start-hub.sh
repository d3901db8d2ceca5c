#!/bin/bash
# Starts a hub, and saves each new site's token as TOKENS/NAME/token, so that no token reaches the log.
set -euo pipefail
address=$1 sites=$2 tokens=$3

deliver() {
    local line name token
    umask 077
    while IFS= read -r line; do
        read -r name token <<<"$line"
        if [[ ,$sites, == *,"$name",* && $token == "$address"/* ]]; then
            # A site must never find half a token.
            echo "$token" >"$tokens/$name/token.new"
            mv "$tokens/$name/token.new" "$tokens/$name/token"
        else
            echo "$line"
        fi
    done
}

# The hub invites only the sites that it does not know, so a restart makes no new tokens.
exec fedplat hub hub --address "$address" --invite "$sites" > >(deliver)
